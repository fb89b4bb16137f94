"""The build record of a job."""

import re

from torchkiln import __version__, report
from torchkiln.binary import package
from torchkiln.builders.job import Job, Raw
from torchkiln.model import BuildRecord

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|(^|_)KEY($|_)", re.IGNORECASE)
_PLACE = re.compile(r"\w+://\S+|(?:(?<![\w./])|(?<=-[IL]))~?/[^\s:;,]+")


def build_record(job: Job, raw: Raw) -> BuildRecord:
    made = package.read_metadata(raw.path)
    if made.name.replace("_", "-").lower() != job.recipe.name.replace("_", "-").lower():
        report.warn(f"the recipe is named {job.recipe.name}, but its package is {made.name}")
    return BuildRecord(
        name=made.name,
        version=made.version.partition("+")[0],
        cell=job.cell,
        source_sha256=job.source.sha256,
        recipe=job.recipe.recorded,
        builder=raw.builder,
        torch=raw.torch,
        cxx11_abi=job.cell.upstream.cxx11_abi,
        compilers=raw.compilers,
        archs=() if job.keep_archs else job.archs,
        flags={name: public_value(name, value) for name, value in sorted(job.env.items())},
        requires=raw.requires,
        waivers=job.recipe.waivers,
        substitutions=raw.substitutions,
        build_number=job.recipe.build.number,
        publish_require=job.recipe.publish_require,
        torchkiln=__version__,
    )


def public_value(name: str, value: str) -> str:
    """A variable as an artifact may show it: with no credential, path or mirror."""
    return "****" if _SECRET_NAME.search(name) else _PLACE.sub("****", value)
