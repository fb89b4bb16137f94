"""Lay out the folder that the standalone runner works from, for this machine or for another."""

import shutil
import zipfile
from pathlib import Path

from torchkiln.binary import package
from torchkiln.errors import BadInput
from torchkiln.index import layout, tree
from torchkiln.recipes import stage
from torchkiln.recipes.schema import Recipe, StagedSource
from torchkiln.store import cache, hashing
from torchkiln.verify import standalone
from torchkiln.verify.candidates import Candidate, top_level_modules
from torchkiln.verify.environments import Prepared
from torchkiln.verify.standalone.plan import Plan, Subject, Suite

RUNNER = "run.py"
_RUNNER_TEXT = '''"""Tests or times the artifacts in this folder, offline. See `python run.py --help`."""

import sys
from pathlib import Path

sys.dont_write_bytecode = True

from runner.main import main

sys.exit(main(Path(__file__).resolve().parent))
'''


class Packer:
    def __init__(self, folder: Path, gate: str) -> None:
        self.folder = folder
        self.plan = Plan([gate], [], {})
        folder.mkdir(parents=True, exist_ok=True)

    def add_suite(self, recipe: Recipe, source: StagedSource | None = None) -> None:
        if recipe.name in self.plan.suites:
            return
        tests, files = recipe.test, f"tests/{recipe.name}"
        if source:
            _copy_tests(recipe, source, self.folder / files)
        elif tests.files:
            with stage.staged(recipe) as staged:
                _copy_tests(recipe, staged, self.folder / files)
        commands = {
            "smoke": tests.smoke_command,
            "import": tests.command,
            "full": tests.gpu_command,
            "kernels": tests.kernels_command,
            "bench": tests.bench_command,
        }
        self.plan.suites[recipe.name] = Suite(
            folder=files,
            commands={kind: list(command) for kind, command in commands.items() if command},
            requires=list(tests.requires),
            any_cuda=recipe.build.sibling_torch,
        )

    def add(
        self, candidate: Candidate, prepared: Prepared | None = None, *, under_test: bool, is_host: bool
    ) -> None:
        self.add_suite(candidate.recipe)
        self._refuse_shadows(candidate)
        cell, metadata = candidate.cell, candidate.metadata
        carried = self._carry(candidate)
        subject = Subject(
            file=candidate.file.name,
            sha256=candidate.sha256,
            recipe=candidate.recipe.name,
            variant=cell.variant,
            torch=cell.label.torch,
            carried=carried,
            carried_sha256=candidate.sha256,
            imports=candidate.imports(),
            device_code=candidate.device_code(),
            under_test=under_test,
            is_host=is_host,
        )
        if cell.format == "wheel":
            subject.requirement = f"{metadata.name}=={metadata.version}"
            subject.page = str(Path(carried).parents[2] / layout.release_folder(cell.label))
            subject.pythons = candidate.pythons()
            subject.cxx11_abi = metadata.record.cxx11_abi if metadata.record else None
            subject.requires = candidate.other_requirements()
        else:
            subject.carried_sha256 = hashing.file_sha256(self.folder / carried)
        if prepared:
            subject.interpreter, subject.variables = str(prepared.python), prepared.variables
            subject.installed = prepared.installed
        self.plan.subjects.append(subject)

    def add_script(self, script: Path) -> None:
        self.plan.script = f"script/{script.name}"
        (self.folder / "script").mkdir()
        shutil.copyfile(script, self.folder / self.plan.script)

    def finish(self) -> Path:
        """Returns the script that runs it."""
        (self.folder / "runner").mkdir()
        for module in Path(standalone.__file__).parent.glob("*.py"):
            shutil.copyfile(module, self.folder / "runner" / module.name)
        (self.folder / RUNNER).write_text(_RUNNER_TEXT)
        self.plan.write(self.folder)
        return self.folder / RUNNER

    def _carry(self, candidate: Candidate) -> str:
        if candidate.cell.format == "wheel":
            # An index to itself, or pip could choose another build of the same version in its place.
            index = f"index/{len(self.plan.subjects) + 1}"
            return f"{index}/{tree.add(self.folder / index, candidate.file).path}"
        # Python's own library cannot read zstandard.
        carried = f"conda/{candidate.file.name}.zip"
        (self.folder / "conda").mkdir(exist_ok=True)
        with (
            cache.workspace() as files,
            zipfile.ZipFile(self.folder / carried, "w", zipfile.ZIP_DEFLATED) as out,
        ):
            package.extract(candidate.file, files)
            for path in sorted(files.rglob("*")):
                if path.is_file():
                    with path.open("rb") as content, out.open(str(path.relative_to(files)), "w") as member:
                        shutil.copyfileobj(content, member)
        return carried

    def _refuse_shadows(self, candidate: Candidate) -> None:
        tests = self.folder / self.plan.suites[candidate.recipe.name].folder
        for module in top_level_modules(candidate.metadata.members, candidate.cell.format):
            path = module.replace(".", "/")
            if (tests / f"{path}.py").exists() or (tests / path / "__init__.py").exists():
                raise BadInput(
                    f"test.files of {candidate.recipe.name} holds the source of {module}, "
                    "which the tests would import in place of the artifact",
                    "list only the tests",
                )


def _copy_tests(recipe: Recipe, source: StagedSource, target: Path) -> None:
    for pattern in recipe.test.files:
        for root in (source.root, recipe.folder):
            if root.is_dir() and (found := stage.matches(root, pattern)):
                break
        else:
            raise BadInput(
                f"test.files of {recipe.name} names {pattern!r}, "
                "which is not in its source or beside its recipe",
                "correct it, or add it to source.include",
            )
        for path in found:
            _copy(path, target / path.relative_to(root), ())


def _copy(path: Path, target: Path, above: tuple[Path, ...]) -> None:
    """Links become what they lead to, since not every way to a GPU host keeps them."""
    if path.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
        target.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
    elif path.is_dir() and path.name != "__pycache__" and path.resolve() not in above:
        for child in path.iterdir():
            _copy(child, target / child.name, (*above, path.resolve()))
