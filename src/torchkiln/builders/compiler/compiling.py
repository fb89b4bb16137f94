"""Compile one source: preprocess it, look for that text in the cache, and otherwise make the output."""

from __future__ import annotations

import gc
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Iterator

from torchkiln.builders.compiler import dependency_file, fast, header_weights, pool, ways
from torchkiln.builders.compiler.arguments import OUTPUT, attached, last_value, sources_of
from torchkiln.builders.compiler.steps import CompilePlainly, Steps
from torchkiln.builders.compiler.toolkits import Toolkits

_OUTPUT, _MESSAGES = "output", "messages"


class Compilation:
    """`call` collects what torchkiln is told about it afterwards."""

    def __init__(self, config: dict[str, Any], command: list[str], kind: str, call: dict[str, Any]) -> None:
        self._config, self._command, self._kind, self._call = config, command, kind, call
        self._sources = sources_of(command[1:])
        self._output = Path(last_value(command, OUTPUT) or "")
        self._name = os.urandom(8).hex()
        self._summary: dict[str, Any] = {"source": Path(self._sources[0]).name, "seconds": 0, "cached": False}

    def run(self) -> int:
        gc.disable()  # many objects, no garbage
        with tempfile.TemporaryDirectory(dir=self._config["steps"]) as scratch:
            status = self._compile(Steps(self._config, self._command, self._kind, Path(scratch)))
        write_report(Path(self._config["compiles"], self._name), self._summary)
        self._show("done")
        return status

    def _compile(self, steps: Steps) -> int:
        try:
            with self._slot(memory=1):
                steps.preprocess()
        except CompilePlainly:
            return self._run_plainly()
        refusal = self._describe(steps)
        if refusal:
            return refuse(self._call, f"{self._sources[0]}:1: error: {refusal}")
        way = ways.choose(self._command, self._kind, steps)
        status = self._run_plainly() if way == ways.UNCACHED else self._obtain(steps, way)
        if status == 0 and ways.is_cacheable(self._command, self._kind):
            # nvcc's own list covers one arch. The config is new in each build, and holds flags.
            inputs = [*self._sources, *sorted(steps.included), self._config["file"]]
            dependency_file.write(self._command, inputs)
        return status

    def _describe(self, steps: Steps) -> str:
        """Note what was read. Returns why the file must not be compiled, if there is a reason."""
        reads = {os.path.realpath(name): _sha256(content) for name, content in steps.own_files.items()}
        macros = attached(self._command, "-D") + attached(self._command, "-U")
        facts = [self._summary["source"], sorted(macros), steps.own_digests()]
        self._call["reads"].update(reads)
        self._call["signature"] = _sha256(steps.cache.without_folders(json.dumps(facts)).encode())
        if self._call["is_trial"]:
            return ""
        if self._config["expected"] is not None and self._call["signature"] not in self._config["expected"]:
            return "it is compiled with other macros or headers, or only then"
        header = Toolkits(self._config).foreign_header(steps.included)
        return f"it includes {header}, of another CUDA toolkit than this build's" if header else ""

    def _obtain(self, steps: Steps, way: str) -> int:
        key = steps.key(way)
        self._show("twin")
        with steps.cache.wait_for_twin(key):
            found = steps.cache.get(key)
            if found:
                self._output.write_bytes(found[_OUTPUT])
                sys.stderr.buffer.write(found[_MESSAGES])
                self._summary["cached"] = True
                return 0
            self._weigh_headers(steps)
            messages = None if way == ways.PLAIN else self._run_in_steps(steps, way)
            if messages is None:
                status = self._run_plainly()
                if status:  # then the fault is the project's
                    self._summary.pop("why_plain", None)
                # That read the files again, so after an edit it did not compile the key's text.
                if status or steps.own_files_have_changed() or not self._output.is_file():
                    return status
                messages = os.fsencode(self._call["said"])
            steps.cache.put(key, {_OUTPUT: self._output.read_bytes(), _MESSAGES: messages})
        return 0

    def _run_in_steps(self, steps: Steps, way: str) -> bytes | None:
        """Return the compilers' messages, or None if the file has to be compiled plainly."""
        try:
            with self._slot(self._config["pool"]["costs"][self._kind]):
                fast.compile_in_steps(steps, self._output, prunes=way == ways.PRUNED)
        except CompilePlainly as reason:
            self._summary["why_plain"] = str(reason)
            return None
        self._summary["pruned"] = way == ways.PRUNED
        messages = b"".join(dict.fromkeys(steps.messages))
        sys.stderr.buffer.write(messages)
        return messages

    def _run_plainly(self) -> int:
        with self._slot(self._config["pool"]["costs"][self._kind]):
            return run_noting_messages(self._command, self._call)

    def _weigh_headers(self, steps: Steps) -> None:
        if self._config["weigh_headers"] and steps.passes:
            text = steps.passes[0].files[-1].read_text(errors="replace")
            header, share = header_weights.heaviest_header(text, self._config["source"])
            self._summary.update(header=header, header_share=share)

    @contextmanager
    def _slot(self, memory: int) -> Iterator[None]:
        self._show("slot")
        with ExitStack() as held:
            for lock in pool.wait_for_room(self._config["pool"], memory):
                held.enter_context(lock)
            self._show("running")
            started = time.monotonic()
            try:
                yield
            finally:
                self._summary["seconds"] += time.monotonic() - started

    def _show(self, state: str) -> None:
        facts = {"folder": str(Path.cwd()), "counts": not self._call["is_trial"], "state": state}
        write_report(Path(self._config["progress"], self._name), facts)


def run_noting_messages(command: list[str], call: dict[str, Any]) -> int:
    done = subprocess.run(command, stderr=subprocess.PIPE, check=False)
    sys.stderr.buffer.write(done.stderr)
    call["said"] = os.fsdecode(done.stderr)
    return done.returncode


def refuse(call: dict[str, Any], error: str) -> int:
    call["said"] = error
    print(error, file=sys.stderr)
    return 1


def write_report(stem: Path, value: object) -> None:
    """Write by a rename, since torchkiln reads these while the build runs."""
    stem.with_suffix(".partial").write_text(json.dumps(value))
    stem.with_suffix(".partial").replace(stem.with_suffix(".json"))


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
