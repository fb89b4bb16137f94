"""Compile the preprocessed text in steps: each arch by itself, and without torch's unused declarations."""

from __future__ import annotations

import functools
from pathlib import Path

from torchkiln.builders.compiler import kernel_check, pool, preprocessed, prune
from torchkiln.builders.compiler.folders import Folders
from torchkiln.builders.compiler.steps import CompilePlainly, CompilerStep, Steps

_MESSAGES = "messages"


def compile_in_steps(steps: Steps, output: Path, *, prunes: bool) -> None:
    """Write the object, or raise `CompilePlainly`."""
    front = [step for step in steps.later if step.program in ("cicc", "cudafe++")]
    if prunes:
        _prune(steps, front)
    # One of the front ends writes an id that the others read.
    first = [step for step in front if "--gen_module_id_file" in step.words]
    chains = [
        [start, *(step for step in steps.later if step.program == "ptxas" and start.files[-1] in step.files)]
        for start in front
    ]
    _run(steps, first)
    tasks = [functools.partial(_run, steps, [one for one in chain if one not in first]) for chain in chains]
    pool.side_by_side(steps.config["pool"], tasks)
    rest = [step for step in steps.later if not any(step in chain for chain in chains)]
    if prunes and front:
        kernel_check.compile_checked(front, output, lambda: _run(steps, rest))
    else:
        _run(steps, rest)


def _prune(steps: Steps, front: list[CompilerStep]) -> None:
    reader = preprocessed.Reader(Folders(steps.config["torch_headers"]))
    read_by = {file: step.program for step in front for file in step.files}
    for file in (one.files[-1] for one in steps.passes):
        if front and file not in read_by:
            continue
        whole = file.read_bytes().decode("latin-1")
        try:
            text = prune.pruned(reader.read(whole), device=read_by.get(file) == "cicc")
        except preprocessed.Unreadable as error:
            raise CompilePlainly("its braces do not match") from error
        if reader.text_of_others(text) != reader.text_of_others(whole):
            raise CompilePlainly("pruning changed text that is not torch's")
        file.write_bytes(text.encode("latin-1"))


def _run(steps: Steps, chain: list[CompilerStep]) -> None:
    for step in chain:
        is_cached = step.program in ("cicc", "ptxas")
        steps.messages.append(_run_cached(steps, step) if is_cached else steps.run(step.command))


def _run_cached(steps: Steps, step: CompilerStep) -> bytes:
    """Of the step's files, it reads those that exist, and writes the others. Returns its messages."""
    inputs = [file for file in step.files if file.exists()]
    digests = [steps.cache.digest(file.read_bytes().decode("latin-1")) for file in inputs]
    key = steps.cache.key(step.words, digests, steps.named_files([step]))
    made = steps.cache.get(key)
    if made is None:
        made = {_MESSAGES: steps.run(step.command)}
        made.update((file.name, file.read_bytes()) for file in set(step.files) - set(inputs) if file.exists())
        steps.cache.put(key, made)
    messages = made.pop(_MESSAGES)
    for name, content in made.items():
        (steps.scratch / name).write_bytes(content)
    return messages
