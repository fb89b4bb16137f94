"""Compile the preprocessed text in steps: each pass by itself, and without torch's unused declarations."""

from __future__ import annotations

import functools
import hashlib
import re
import threading
from pathlib import Path

from .. import pool
from . import kernel_check, preprocessed, prune
from .arguments import attached, last_value
from .commands import CompilePlainly, CompilerCommands, CompilerStep
from .folders import Folders
from .host_code import HostCode

_MESSAGES = "messages"
_MAKES_THE_ID = "--gen_module_id_file"
# gcc collects its garbage from 128 MB on, which takes a tenth of the time that torch's headers do.
_LARGER_HEAP = "--param=ggc-min-heapsize=1048576"


def compile_in_steps(commands: CompilerCommands, output: Path, memory: int, *, prunes: bool) -> None:
    """Write the object, or raise `CompilePlainly`. A pass that runs beside another reserves `memory`."""
    front_ends = [step for step in commands.later if step.program in ("cicc", "cudafe++")]
    pruner = _Pruner(commands) if prunes else None
    _name_the_module(commands, front_ends)
    assemblers = [step for step in commands.later if step.program == "ptxas"]
    rest = [step for step in commands.later if step not in (*front_ends, *assemblers)]
    if pruner:
        rest[-1].add(_LARGER_HEAP)

    def run_front_end(step: CompilerStep) -> None:
        if pruner:
            pruner.prune(step.files, device=step.program == "cicc")
        _run(commands, step)

    def run_back_ends() -> None:
        host = HostCode(commands, rest)
        tasks = [functools.partial(_run, commands, step) for step in assemblers]
        pool.side_by_side(commands.config.pool, [*tasks, host.begin], memory)
        host.finish()

    passes = [functools.partial(run_front_end, step) for step in front_ends]
    pool.side_by_side(commands.config.pool, passes, memory)
    if pruner and front_ends:
        kernel_check.compile_checked(front_ends, output, run_back_ends)
        return
    if pruner:
        pruner.prune([one.files[-1] for one in commands.passes], device=False)
    run_back_ends()


def _name_the_module(commands: CompilerCommands, front_ends: list[CompilerStep]) -> None:
    """Write the id in the names of file-local symbols, so that no front end waits for another to write it.

    nvcc hashes the source's path and its first exported name, or adds its process's id if there is none.
    """
    for step in (one for one in front_ends if _MAKES_THE_ID in one.words):
        file, path = (
            last_value(step.words, (option,)) for option in ("--module_id_file_name", "--orig_src_path_name")
        )
        if not file or not path:
            raise CompilePlainly("nvcc's steps are not the known ones")
        name = re.sub(r"[^A-Za-z0-9]", "_", Path(path).name)
        # Not the whole text, since Pythons could then share no cubin.
        macros = [attached(commands.passes[0].words, option) for option in ("-D", "-U")]
        facts = commands.cache.without_folders(repr([path, macros, commands.own_digests()]))
        digest = hashlib.sha256(facts.encode()).hexdigest()
        Path(file).write_text(f"_{digest[:8]}_{len(name)}_{name}_{digest[8:16]}")
        step.remove(_MAKES_THE_ID)


class _Pruner:
    """Prunes one pass at a time, since they share what has been read."""

    def __init__(self, commands: CompilerCommands) -> None:
        self._texts = {one.files[-1] for one in commands.passes}
        self._reader, self._turn = (
            preprocessed.Reader(Folders(commands.config.torch_headers)),
            threading.Lock(),
        )

    def prune(self, files: list[Path], *, device: bool) -> None:
        """Rewrite those of the files that the preprocessor made."""
        for file in self._texts.intersection(files):
            with self._turn:
                whole = file.read_bytes().decode("latin-1")
                try:
                    text = prune.pruned(self._reader.read(whole), device=device)
                except preprocessed.Unreadable as error:
                    raise CompilePlainly("its braces do not match") from error
                if self._reader.text_of_others(text) != self._reader.text_of_others(whole):
                    raise CompilePlainly("pruning changed text that is not torch's")
                file.write_bytes(text.encode("latin-1"))


def _run(commands: CompilerCommands, step: CompilerStep) -> None:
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
