"""The meta.yaml of a recipe that has none.

A setup.py tells its version and requirements only by running, so those are filled in after the build.
"""

import json
import re
import shlex
import sys
from email.message import Message
from email.parser import HeaderParser
from pathlib import Path
from typing import Any

import yaml
from packaging.utils import canonicalize_name

from torchkiln.archives.unpack import unpack
from torchkiln.archives.writer import write_conda
from torchkiln.build.backends import pep517
from torchkiln.build.job import Job
from torchkiln.errors import Failed
from torchkiln.packages.metadata import read_metadata
from torchkiln.store import atomic
from torchkiln.toolchain import conda_specs, torch

_COMPILERS = ("{{ compiler('c') }}", "{{ compiler('cxx') }}", "{{ stdlib('c') }}")
_PLACEHOLDER = "torchkiln-puts-the-compilers-here"
_PLAIN = re.compile(r"[\w.+=<>!~,*/ -]*", re.ASCII)
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')


def meta_yaml(job: Job, facts: Message | None = None) -> str:
    """`facts` is the project's METADATA, once there is one."""
    cell, recipe, facts = job.cell, job.recipe, facts or Message()
    needed = pep517.requirements(job)
    # conda's pytorch bounds numpy by itself, and naming numpy here would pin it for users too.
    needed += [line for line in torch.compatible_releases(cell.torch.version) if not line.startswith("numpy")]
    host = conda_specs.from_requirements(needed, cell.python, headers=True)
    above = job.source.history.prefix if job.source.history else "."
    project = f"./{Path(above, job.source.project.relative_to(job.source.root)).as_posix()}".removesuffix(
        "/."
    )
    options = [project, *(f"--config-settings={pair}" for pair in recipe.build.config_pairs)]
    meta = {
        "package": {"name": str(canonicalize_name(recipe.name)), "version": _version(facts)},
        "source": {"path": "../source"},
        "build": {
            "number": recipe.build.number,
            "string": cell.label.build_string(cell.python, recipe.build.number),
            "script": f"$PYTHON -m pip install {shlex.join(options)} -vv --no-deps --no-build-isolation",
            "ignore_run_exports_from": ["pytorch", "cudatoolkit", "cuda-version"],
        },
        "requirements": {
            "build": [_PLACEHOLDER],
            "host": ["python", "pip", *host, *conda_specs.host_pins(cell)],
            "run": ["python", *conda_specs.run_pins(cell), *_requirements(facts, job)],
        },
        "test": {
            "imports": ["torch", *recipe.test.imports],
            "requires": conda_specs.from_requirements(recipe.test.requires, cell.python),
        },
        "about": _about(facts),
    }
    return inert_yaml(meta).replace(f"- {_PLACEHOLDER}\n", "- " + "\n  - ".join(_COMPILERS) + "\n", 1)


def complete(job: Job, built: Path, scratch: Path) -> Path:
    """Write the package again, with the version, requirements and description that its build has shown."""
    metadata = read_metadata(built)
    facts = HeaderParser().parsestr(metadata.core_metadata.decode(errors="replace"))
    if not facts["Version"]:
        raise Failed(f"the build installed no Python package\nfull log: {job.log}", "check its setup.py")
    tree, version, requires = scratch / "tree", _version(facts), _requirements(facts, job)
    unpack(built, tree)
    info, about = tree / "info", _about(facts)

    index = json.loads((info / "index.json").read_bytes())
    index |= {"version": version, "depends": sorted({*index["depends"], *requires})}
    index |= {"license": about["license"]} if "license" in about else {}
    atomic.write_json(info / "index.json", index)
    atomic.write_json(info / "about.json", json.loads((info / "about.json").read_bytes()) | about)

    rendered = yaml.safe_load((info / "recipe/meta.yaml").read_bytes())
    rendered["package"]["version"], rendered["about"] = version, about
    rendered["requirements"]["run"] = index["depends"]
    atomic.write(info / "recipe/meta.yaml", inert_yaml(rendered))
    atomic.write(info / "recipe/meta.yaml.template", meta_yaml(job, facts))
    return write_conda(tree, scratch / f"{index['name']}-{version}-{index['build']}.conda", level=1)


def _version(facts: Message) -> str:
    return str(facts.get("Version", "0")).partition("+")[0].replace("-", "_")


def _requirements(facts: Message, job: Job) -> list[str]:
    lines = (" ".join(str(line).split()) for line in facts.get_all("Requires-Dist", ()))
    return conda_specs.from_requirements(lines, job.cell.python)


def _about(facts: Message) -> dict[str, Any]:
    fields = {
        "home": facts["Home-page"],
        "license": facts["License-Expression"] or facts["License"],
        "summary": facts["Summary"],
    }
    # Some projects put their licence's whole text there.
    lines = {key: str(text or "").strip().partition("\n")[0] for key, text in fields.items()}
    return {key: line for key, line in lines.items() if line not in ("", "UNKNOWN")}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _PLAIN.fullmatch(text) else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def inert_yaml(value: dict[str, Any]) -> str:
    """Write YAML whose text stays text, although conda-build first runs Jinja and its selectors over it."""
    # In block style, since conda-build reads a flow-style list of variants as nothing.
    text = yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=sys.maxsize)
    return _QUOTED.sub(lambda quoted: re.sub(r"[{#\[]", _escape, quoted[0]), text)


def _escape(character: re.Match[str]) -> str:
    return f"\\x{ord(character[0]):02x}"
