"""Compile the preprocessed text in steps: each arch by itself, and without torch's unused declarations."""

from __future__ import annotations

import functools
from pathlib import Path

from .. import pool
from . import kernel_check, preprocessed, prune
from .commands import CompilePlainly, CompilerCommands, CompilerStep
from .folders import Folders

_MESSAGES = "messages"


def compile_in_steps(commands: CompilerCommands, output: Path, *, prunes: bool) -> None:
    """Write the object, or raise `CompilePlainly`."""
    front_ends = [step for step in commands.later if step.program in ("cicc", "cudafe++")]
    if prunes:
        _prune(commands, front_ends)
    # One of the front ends writes an id that the others read.
    first = [step for step in front_ends if "--gen_module_id_file" in step.words]
    chains = [
        [
            start,
            *(step for step in commands.later if step.program == "ptxas" and start.files[-1] in step.files),
        ]
        for start in front_ends
    ]
    _run(commands, first)
    tasks = [
        functools.partial(_run, commands, [one for one in chain if one not in first]) for chain in chains
    ]
    pool.side_by_side(commands.config.pool, tasks)
    rest = [step for step in commands.later if not any(step in chain for chain in chains)]
    if prunes and front_ends:
        kernel_check.compile_checked(front_ends, output, lambda: _run(commands, rest))
    else:
        _run(commands, rest)


def _prune(commands: CompilerCommands, front_ends: list[CompilerStep]) -> None:
    reader = preprocessed.Reader(Folders(commands.config.torch_headers))
    read_by = {file: step.program for step in front_ends for file in step.files}
    for file in (one.files[-1] for one in commands.passes):
        if front_ends and file not in read_by:
            continue
        whole = file.read_bytes().decode("latin-1")
        try:
            text = prune.pruned(reader.read(whole), device=read_by.get(file) == "cicc")
        except preprocessed.Unreadable as error:
            raise CompilePlainly("its braces do not match") from error
        if reader.text_of_others(text) != reader.text_of_others(whole):
            raise CompilePlainly("pruning changed text that is not torch's")
        file.write_bytes(text.encode("latin-1"))


def _run(commands: CompilerCommands, chain: list[CompilerStep]) -> None:
    for step in chain:
        is_cached = step.program in ("cicc", "ptxas")
        commands.messages.append(_run_cached(commands, step) if is_cached else commands.run(step.command))


def _run_cached(commands: CompilerCommands, step: CompilerStep) -> bytes:
    """Run a step through the cache, and return its messages. It writes those of its files that it lacks."""
    inputs = [file for file in step.files if file.exists()]
    digests = [commands.cache.digest(file.read_bytes().decode("latin-1")) for file in inputs]
    key = commands.cache.key(step.words, digests, commands.named_files([step]))
    made = commands.cache.get(key)
    if made is None:
        made = {_MESSAGES: commands.run(step.command)}
        made.update((file.name, file.read_bytes()) for file in set(step.files) - set(inputs) if file.exists())
        commands.cache.put(key, made)
    messages = made.pop(_MESSAGES)
    for name, content in made.items():
        (commands.scratch / name).write_bytes(content)
    return messages
