"""Lay out the folder that the runner works from, for this machine or for another."""

import shutil
from pathlib import Path

from torchkiln.archives.unpack import unpack
from torchkiln.archives.writer import write_zip
from torchkiln.errors import BadInput
from torchkiln.index import ledger, tree
from torchkiln.index.describe import describe
from torchkiln.model import evidence, placement
from torchkiln.model.artifact import Artifact
from torchkiln.model.evidence import SPEED_LIMIT
from torchkiln.model.results import id_of
from torchkiln.recipes.schema import Recipe, SourceOf
from torchkiln.store import atomic, cache, hashing
from torchkiln.testing import suite
from torchkiln.testing.job import TestJob
from torchkiln.testing.runner.manifest import BundledFile, Manifest, Suite
from torchkiln.toolchain.environments import TestEnvironment

RUNNER = "run.py"
_RUNNER_TEXT = '''"""Tests or times the artifacts in this folder, offline. See `python run.py --help`."""

import sys
from pathlib import Path

sys.dont_write_bytecode = True

sys.path.insert(0, str(Path(__file__).resolve().with_name("runner")))
from torchkiln.testing.runner.main import main
sys.exit(main(Path(__file__).resolve().parent))
'''


class Packer:
    def __init__(self, folder: Path, gate: str, source_of: SourceOf) -> None:
        self.folder, self._source_of = folder, source_of
        self.manifest = Manifest([gate], [], {}, SPEED_LIMIT)
        folder.mkdir(parents=True, exist_ok=True)

    def _add_suite(self, recipe: Recipe) -> None:
        if recipe.name in self.manifest.suites:
            return
        folder = f"tests/{recipe.name}"
        files = suite.files(recipe, self._source_of(recipe) if recipe.test.files else None)
        for name, path in files.items():
            atomic.copy_plain(path, self.folder / folder / name)
        self.manifest.suites[recipe.name] = Suite(
            folder=folder,
            commands={kind: list(command) for kind, command in suite.commands(recipe).items() if command},
            requires=list(recipe.test.requires),
            fingerprints=suite.fingerprints(recipe, files),
            any_cuda=recipe.build.sibling_torch,
        )

    def add(
        self, job: TestJob, prepared: TestEnvironment | None = None, *, under_test: bool, is_launcher: bool
    ) -> None:
        self._add_suite(job.recipe)
        if hashing.file_sha256(job.file) != job.artifact.sha256:
            raise BadInput(
                f"{job.file} has changed since it was indexed", "build it again, or run `torchkiln index`"
            )
        self._refuse_shadows(job)
        [artifact] = ledger.recall([job.artifact])
        self.manifest.after += map(id_of, filter(evidence.has_failed, artifact.results))
        carried = self._carry(job)
        bundled = BundledFile(
            file=job.file.name,
            sha256=artifact.sha256,
            recipe=job.recipe.name,
            variant=str(artifact.variant),
            label=artifact.label.local,
            cuda_major=artifact.variant.cuda_major,
            torch=artifact.label.series,
            stable_abi=artifact.stable_abi,
            machine=job.cell.platform.machine,
            needs_import=job.needs_import,
            carried=carried,
            carried_sha256=artifact.sha256,
            imports=list(job.recipe.test.imports) or job.modules,
            device_code=job.device_code(),
            under_test=under_test,
            is_host=is_launcher,
        )
        if job.pip_installs:
            bundled.requirement = f"{artifact.name}=={artifact.version}"
            page = placement.release_folder(placement.served(artifact)[0])
            bundled.page = carried.removesuffix(artifact.path) + page
            bundled.pythons = job.pythons
            bundled.cxx11_abi = artifact.cxx11_abi
            bundled.requires = job.other_requirements()
            bundled.needs = [] if prepared else list(map(self._carry_needed, job.needs))
        else:
            bundled.carried_sha256 = hashing.file_sha256(self.folder / carried)
        if prepared:
            bundled.interpreter, bundled.variables = str(prepared.python), prepared.variables
            bundled.installed = prepared.has_artifact
        self.manifest.subjects.append(bundled)

    def add_script(self, script: Path) -> None:
        self.manifest.script = f"script/{script.name}"
        (self.folder / "script").mkdir()
        shutil.copyfile(script, self.folder / self.manifest.script)

    def finish(self) -> Path:
        """Returns the script that runs it."""
        ours, copy = Path(__file__).parents[1], self.folder / "runner/torchkiln"
        for module in (*ours.glob("testing/runner/*.py"), ours / "model/gpu_support.py"):
            atomic.copy_plain(module, copy / module.relative_to(ours))
        for package in (".", "testing", "model"):
            (copy / package / "__init__.py").touch()
        (self.folder / RUNNER).write_text(_RUNNER_TEXT)
        self.manifest.write(self.folder)
        return self.folder / RUNNER

    def _carry(self, job: TestJob) -> str:
        if job.pip_installs:
            # An index to itself, or pip could choose another build of the same version in its place.
            index = f"index/{len(self.manifest.subjects) + 1}"
            return f"{index}/{tree.add(self.folder / index, describe(job.file)).path}"
        # Python's own library cannot read zstandard.
        carried = f"conda/{job.file.name}.zip"
        (self.folder / "conda").mkdir(exist_ok=True)
        with cache.workspace() as files:
            unpack(job.file, files)
            write_zip(files, filter(Path.is_file, sorted(files.rglob("*"))), self.folder / carried)
        return carried

    def _carry_needed(self, wheel: Artifact) -> str:
        assert wheel.local_file
        atomic.copy_plain(wheel.local_file, self.folder / "index/needed" / wheel.file)
        return f"index/needed/{wheel.file}"

    def _refuse_shadows(self, job: TestJob) -> None:
        tests = self.folder / self.manifest.suites[job.recipe.name].folder
        for module in job.modules:
            path = module.replace(".", "/")
            if (tests / f"{path}.py").exists() or (tests / path / "__init__.py").exists():
                raise BadInput(
                    f"test.files of {job.recipe.name} holds the source of {module}, "
                    "which the tests would import in place of the artifact",
                    "list only the tests",
                )
