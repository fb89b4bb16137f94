"""Import what was just installed, and say which of its lines fails."""

import re
from collections.abc import Collection
from contextlib import suppress

from torchkiln import process, report, settings
from torchkiln.errors import Unavailable
from torchkiln.host.interpreter import Interpreter
from torchkiln.model.artifact import Artifact
from torchkiln.packages.metadata import read_metadata
from torchkiln.store import cache
from torchkiln.testing.job import top_level_modules

_SECONDS = 60
_FRAME = re.compile(r'(?m)^  File "([^"<]+)", line (\d+).*(?:\n    (.*))?')
_ADVICE = {
    r"No module named '(?!torch\b|numpy\.|imp'|distutils\b)(\w+)'": "install the package that provides {}",
    r"NVIDIA driver|No CUDA GPUs": "it asks for a GPU when it is imported, so use it where there is one",
    r"CUDA_HOME|nvcc|Ninja is required|Error building extension": "start it with `torchkiln run`",
    r"No module named|has no attribute|cannot import name": "change that line: what it uses was removed",
}


def warn_of_failures(artifact: Artifact, interpreter: Interpreter) -> None:
    assert artifact.local_file
    members = read_metadata(artifact.local_file).members
    modules = top_level_modules(members)
    with cache.workspace() as empty, suppress(Unavailable):  # a slow import is no failure
        for module in modules:
            command = [str(interpreter.executable), "-X", "faulthandler", "-c", f"import torch, {module}"]
            done = process.run(command, cwd=empty, env=settings.environment(), timeout=_SECONDS, check=False)
            if done.status:
                report.warn(_explain(module, done.stderr, members))


def _explain(module: str, said: str, members: Collection[str]) -> str:
    own = [place for place in _FRAME.findall(said) if any(place[0].endswith(f"/{one}") for one in members)]
    where = " at {}:{} ({})".format(*own[-1]) if own else ""
    lines = said.strip().splitlines() or ["it ended without a message"]
    error = next((line for line in reversed(lines) if re.match(r"[\w.]+(Error|Exception)\b", line)), lines[0])
    advice = (
        f"\n  {fix.format(*found.groups())}"
        for pattern, fix in _ADVICE.items()
        if (found := re.search(pattern, error))
    )
    return f"its compiled files load, but `import {module}` fails{where}: {error[:300]}{next(advice, '')}"
