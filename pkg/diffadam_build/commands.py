"""The setuptools commands that differ from the stock ones."""

from __future__ import annotations

import shutil
from pathlib import Path

from setuptools.command.build_ext import build_ext
from setuptools.command.sdist import sdist

try:
    from setuptools.command.bdist_wheel import bdist_wheel
except ImportError:  # setuptools before 70.1
    from wheel.bdist_wheel import bdist_wheel  # type: ignore[no-redef,unused-ignore]

from .native import PROJECT, build_native, shared_path


class BuildNative(build_ext):
    def run(self) -> None:
        build_native(self.distribution.get_version(), self._destination())

    def get_outputs(self) -> list[str]:
        return sorted(map(str, self._destination().glob("*")))

    def get_output_mapping(self) -> dict[str, str]:
        return {}

    def _destination(self) -> Path:
        in_place = self.inplace or getattr(self, "editable_mode", False)
        return (PROJECT / "src" if in_place else Path(self.build_lib)) / "diffadam" / "lib"


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class SdistWithSources(sdist):
    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        shutil.rmtree(Path(base_dir, "csrc"), ignore_errors=True)
        shutil.copytree(shared_path("csrc"), Path(base_dir, "csrc"))
        if not Path(base_dir, "LICENSE").exists():
            shutil.copy(shared_path("LICENSE"), base_dir)


COMMANDS = {"build_ext": BuildNative, "bdist_wheel": WheelForAnyPython, "sdist": SdistWithSources}
