"""The one table of packers: each turns a repaired tree into the finished file of its format."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from torchkiln.build.job import BuildOutput, Job
from torchkiln.build.masking import Masker
from torchkiln.build.stamp import conda, wheel
from torchkiln.index.describe import describe
from torchkiln.model.artifact import Artifact
from torchkiln.model.records import MASK, BuildRecord
from torchkiln.model.torch import FormatName
from torchkiln.toolchain import conda_tools

_JSON_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')


def _pack_wheel(job: Job, output: BuildOutput, tree: Path, record: BuildRecord, folder: Path) -> Artifact:
    index_url, python_abi = job.recipe.index_url, job.recipe.build.python_abi
    return describe(
        wheel.pack(
            tree,
            output.path,
            record,
            job.cell,
            folder,
            index_url=index_url,
            python_abi=python_abi,
            is_local=job.options.as_is,
        )
    )


def _pack_conda(job: Job, output: BuildOutput, tree: Path, record: BuildRecord, folder: Path) -> Artifact:
    host, work = output.site_packages[0].parents[2], tree.parent
    _mask_recipe(job, tree / "info")
    file = conda.pack(tree, record, folder, host=host, work=work, index_url=job.recipe.index_url)
    return describe(file, conda_tools.index_entry(file, job.cell.platform.subdir, work / "indexed", job.log))


def _mask_recipe(job: Job, info: Path) -> None:
    """conda-build keeps the recipe in the package, where a variable's value may be written out."""
    public = (info / "index.json").read_text()
    # A value that the package's own name or requirements hold is no secret, and its tests need it.
    masker = Masker({name: value for name, value in job.flags.items() if value not in public})
    for path in (path for path in info.glob("recipe/**/*") if path.is_file()):
        text = path.read_text(encoding="utf-8", errors="surrogateescape")
        if (masked := masker.mask(text)) != text:
            # In YAML, a value that starts with a star is an alias.
            masked = re.sub(rf"(?m)((?::|^\s*-) +)({re.escape(MASK)}.*)$", r"\1'\2'", masked)
            path.write_text(masked, encoding="utf-8", errors="surrogateescape")
    # It repeats the recipe's `about` and `extra`.
    if (about := info / "about.json").is_file():
        texts = _JSON_TEXT.sub(lambda text: _masked_json(text[0], masker), about.read_text(encoding="utf-8"))
        about.write_text(texts, encoding="utf-8")


def _masked_json(quoted: str, masker: Masker) -> str:
    text = json.loads(quoted)
    return quoted if (masked := masker.mask(text)) == text else json.dumps(masked)


PACKERS: dict[FormatName, Callable[[Job, BuildOutput, Path, BuildRecord, Path], Artifact]] = {
    FormatName.WHEEL: _pack_wheel,
    FormatName.CONDA: _pack_conda,
}
