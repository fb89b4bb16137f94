"""Install a conda package with `conda-build --test`, whose environment then serves the recipe's tests too."""

import re
import shutil
from pathlib import Path

from torchkiln import report, settings
from torchkiln.errors import Failed
from torchkiln.model import PLATFORM
from torchkiln.store import cache
from torchkiln.toolchain import conda_specs, conda_tools
from torchkiln.verify.candidates import Candidate


def install(candidate: Candidate, folder: Path) -> tuple[Path, dict[str, str]]:
    """Run the package's own test section. Returns the environment's Python and its variables."""
    cell, recipe, log = candidate.cell, candidate.recipe, cache.new_log(f"{candidate.cell.id}-test")
    # A hand-written meta.yaml knows conda's names for these better than a translation does.
    requires = () if (recipe.folder / "meta.yaml").is_file() else recipe.test.requires
    extra = ["python", *conda_specs.from_requirements(requires, cell.python)]
    with conda_tools.session(cell, recipe.conda_channels, folder, log) as session:
        (session.root / PLATFORM).mkdir(parents=True)
        package = shutil.copy(candidate.file, session.root / PLATFORM)
        prefix = session.root / "_test_env"
        with report.step("conda-build --test"):
            done = session.conda_build("--test", package, "--no-long-test-prefix", "--extra-deps", *extra)
            # conda-build makes no environment for a package with no test section.
            if not done.status and not prefix.is_dir():
                exact = "=".join(candidate.file.name.removesuffix(".conda").rsplit("-", 2))
                channel = session.root.as_uri()
                done = session.conda("create", "--yes", "-p", prefix, "-c", channel, exact, *extra)
    if done.status:
        cause = conda_tools.unsolved(done.output) or _end_of_script(done.output)
        raise Failed(
            f"{candidate.file.name} did not pass `conda-build --test`:\n{cause}\nfull log: {log}",
            "correct the package, its requirements or its test section; --no-test skips the test",
        )
    variables = {
        "PATH": f"{prefix / 'bin'}:{conda_tools.SYSTEM_PATH}",
        "CONDA_PREFIX": str(prefix),
        "HOME": str(folder / "home"),
        "LANG": "C.UTF-8",
        "PYTHONNOUSERSITE": "1",
        **settings.gpu_environment(),
    }
    return prefix / "bin/python", variables


def _end_of_script(output: str) -> str:
    """The last that the test said, before conda-build's own parting words and traceback."""
    said = re.split(r"Tests failed for|Leaving build/test directories", output, maxsplit=1)[0]
    lines = [
        line for line in said.splitlines() if line and not line.startswith((" ", "Traceback", "WARNING"))
    ]
    return "\n".join(f"  {line[:300]}" for line in lines[-4:])
