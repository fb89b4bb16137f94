"""What a bundle asks its runner to do. Paths are relative to the bundle."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FILE = "torchkiln-bundle.json"
SCHEMA = 1


class Skip(Exception):
    """This machine cannot tell whether the artifact works."""


class Failure(Exception):
    """The artifact does not work."""

    facts: dict[str, Any] | None = None  # of the environment, where that is as far as it got


@dataclass
class BundledFile:
    """One artifact: under test, or a launcher of other builds' kernels."""

    file: str
    sha256: str
    recipe: str
    variant: str
    label: str
    cuda_major: int | None
    torch: str  # the release, or the whole version of a torch that is no public one
    carried: str  # a wheel, or a conda package's files as a zip
    carried_sha256: str
    imports: list[str]
    device_code: list[str]  # such as "sm_86" and "compute_86"
    under_test: bool
    is_host: bool  # whether it is a launcher, and may run the kernels of its recipe's other builds
    stable_abi: bool = False  # then it serves later releases too
    machine: str = "x86_64"
    needs_import: bool = False  # it has not passed that level yet
    # How pip installs it, and where it can. Empty for a conda package.
    requirement: str = ""
    page: str = ""
    pythons: list[str] = field(default_factory=list)
    cxx11_abi: bool | None = None
    requires: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)  # wheels of other extensions, for the same torch
    # An environment that was made for it on this machine. Without one, it goes beside the runner's own torch.
    interpreter: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    installed: bool = False


@dataclass
class Suite:
    """One recipe's tests. The keys of `commands` are among import, smoke, full, kernels and bench."""

    folder: str
    commands: dict[str, list[str]]
    requires: list[str]
    fingerprints: dict[str, str]  # of each kind of command, with the files that it runs on
    any_cuda: bool  # whether its builds run beside a torch of another CUDA major


@dataclass
class Manifest:
    gates: list[str]  # what runs by default: "smoke", "test" or "bench"
    subjects: list[BundledFile]
    suites: dict[str, Suite]
    speed_limit: float  # a build may take this many times as long as the best one
    script: str = ""  # timed in place of the suites' benchmarks
    after: list[str] = field(default_factory=list)  # the ids of the failures that were known when it was made

    def write(self, bundle: Path) -> None:
        (bundle / FILE).write_text(json.dumps({"schema": SCHEMA, **asdict(self)}, indent=2), encoding="utf-8")

    @classmethod
    def read(cls, bundle: Path) -> Manifest:
        values = json.loads((bundle / FILE).read_bytes())
        return cls(
            gates=values["gates"],
            subjects=[BundledFile(**bundled) for bundled in values["subjects"]],
            suites={name: Suite(**suite) for name, suite in values["suites"].items()},
            speed_limit=values["speed_limit"],
            script=values["script"],
            after=values["after"],
        )
