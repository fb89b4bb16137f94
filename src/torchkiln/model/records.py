"""What a build and an audit leave behind.

These are stored formats. A field that is added later needs a default, so that older files still open.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from torchkiln.model.cell import CellSpec
from torchkiln.model.results import Level

MASK = "****"  # in a recorded variable, for text that may be private
_OPTIONAL = {"omit_default": True}


@dataclass(frozen=True)
class Substitution:
    component: str
    wanted: str
    used: str

    def __str__(self) -> str:
        return f"{self.component}: wanted {self.wanted}, used {self.used}"


@dataclass(frozen=True)
class Secret:
    path: str
    kind: str  # such as "a private key", and never the secret itself

    def __str__(self) -> str:
        return f"{self.path} holds {self.kind}"


@dataclass(frozen=True)
class BuildRecord:
    """`*.dist-info/torchkiln.json`. It names no path, mirror or credential."""

    SCHEMA: ClassVar[int] = 1
    FILE: ClassVar[str] = "torchkiln.json"

    name: str
    version: str  # without the label
    cell: CellSpec
    source_sha256: str
    recipe: dict[str, Any]  # its tables as in TOML, less paths and URLs of the source
    builder: str
    torch: str  # the one compiled against, such as "1.12.1+cu102"
    cxx11_abi: bool
    compilers: dict[str, str]  # versions of "gcc", "sysroot", and "nvcc" or "nvrtc"
    archs: tuple[str, ...] = ()
    flags: dict[str, str] = field(default_factory=dict)  # the recipe's and the command line's variables
    requires: dict[str, str] = field(default_factory=dict)  # versions of the build requirements
    waivers: dict[str, str] = field(default_factory=dict)
    substitutions: tuple[Substitution, ...] = ()
    build_number: int = 0
    publish_require: Level = "kernels"
    torchkiln: str = ""
    # A record that lacks these leaves them out, so that it keeps the build id that was stored with it.
    cpu_baseline: str = field(default="", metadata=_OPTIONAL)  # what `-march=native` stood for
    cpu_features: tuple[str, ...] = field(default=(), metadata=_OPTIONAL)  # those that the guard asks for
    adjustments: tuple[str, ...] = field(default=(), metadata=_OPTIONAL)  # to what the project asked for
    # Of the files that went in, and that `source_sha256` does not cover, such as a header outside the source.
    other_inputs_sha256: str = field(default="", metadata=_OPTIONAL)
    # The short hash of each of them that lies in the source. None if there are none, or before 0.3.0.
    other_sources: tuple[str, ...] | None = field(default=None, metadata=_OPTIONAL)
    secrets: tuple[Secret, ...] = field(default=(), metadata=_OPTIONAL)  # masked values in the packed files
    fast_compile: bool | None = field(default=None, metadata=_OPTIONAL)
    ports: tuple[str, ...] = field(default=(), metadata=_OPTIONAL)
    local: bool = field(default=False, metadata=_OPTIONAL)  # made by the machine's own compilers
    # What a driver must support to unpack the kernels, where that is more than their compiler's major.
    driver_cuda: str = field(default="", metadata=_OPTIONAL)

    @property
    def local_version(self) -> str:
        build = self.recipe.get("build")
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            return self.cell.label.spelled(build["label"], self.cxx11_abi)  # type: ignore[index]
        return self.cell.label.local

    @property
    def extra_pages(self) -> tuple[str, ...]:
        return self._listed_under_publish("extra-pages")

    @property
    def waived_secrets(self) -> tuple[str, ...]:
        return self._listed_under_publish("waive-secrets")

    def _listed_under_publish(self, key: str) -> tuple[str, ...]:
        publish = self.recipe.get("publish")
        listed = publish.get(key) if isinstance(publish, dict) else None
        return tuple(map(str, listed)) if isinstance(listed, list) else ()


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Literal["error", "warning"]
    path: str
    message: str
    fix: str
