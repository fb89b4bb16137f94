"""Install again, from the same code, the extensions that no longer fit the environment's torch or GPUs."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln import report, settings
from torchkiln.errors import BadInput, Failed, Unavailable
from torchkiln.formats import torches
from torchkiln.install import from_index, keeping, origin, uv_project
from torchkiln.install.installation import Installation, Outcome, Say
from torchkiln.install.installers import Installer
from torchkiln.install.local_build import BuildChoices, LocalBuild
from torchkiln.install.origin import Origin
from torchkiln.install.plan import Plan, Wish
from torchkiln.install.wanted import Request, Wanted
from torchkiln.model import spelling
from torchkiln.model.codec import read_json
from torchkiln.model.records import BuildRecord
from torchkiln.packages.installed import Distribution
from torchkiln.recipes.fields import suggestion


def rebuild(wish: Wish, asked: Sequence[str], installer: Installer, say: Say) -> Outcome:
    """Rebuild those that do not fit, or with `asked`, those whether or not they fit."""
    python, present = installer.python, installer.distributions()
    if python.torch is None:
        raise Unavailable(f"{python.executable} has no torch", "name the environment with --interpreter")
    names = list(dict.fromkeys(map(str, map(canonicalize_name, asked))))
    for name in names:
        if name not in present or name == "torch":
            raise BadInput(f"no extension {name} is installed in {python.prefix}", suggestion(name, present))
    installer.check_can_install()
    with ExitStack() as stack:
        planned = Plan(wish, Request(), installer, stack)
        if error := planned.machine().imported.error:
            raise Failed(f"torch itself does not import: {error}", "run: torchkiln doctor")
        assert planned.own
        stale = [
            name for name in torches.COMPANIONS if name in present and not planned.own.has_companion(name)
        ]
        if not names:
            unknown = [name for name, one in present.items() if keeping.is_for_an_unknown_torch(one)]
            for name in unknown:
                report.info(f"nothing records which torch {name} was built for, so it is built again")
            names = sorted({*planned.misfits(present), *stale, *unknown})
        if not names:
            say(f"{python.executable}: every extension fits torch {python.torch.version}")
            return Outcome()
        planned.provided |= dict.fromkeys(name for name in names if name not in torches.COMPANIONS)
        of_uv = [name for name in names if uv_project.is_managed(present[name], python)]
        for name in (name for name in names if name not in of_uv):
            with planned.attempting(name):
                _add(planned, present[name], stack)
        outcome = (
            Installation(planned, (), say).run([])
            if len(of_uv) < len(names)
            else Outcome(failures=planned.failures)
        )
        for name in of_uv:
            with planned.attempting(name):
                uv_project.rebuild(present[name], wish, installer, outcome, say)
        return outcome


def _add(planned: Plan, installed: Distribution, stack: ExitStack) -> None:
    name, version, python = installed.name, installed.version.partition("+")[0], planned.installer.python
    if name in torches.COMPANIONS:
        raise Failed(
            f"{name} {installed.version} is for another torch, and this one needs another",
            f"run: torchkiln install {name}",
        )
    pin = Wanted(name, SpecifierSet(f"=={version}"))
    known = origin.recorded(installed) or _from_its_recipe(installed, pin)
    if known is None:
        raise Failed(
            f"nothing records where {name} {installed.version} came from",
            f"if it is the package index's, run: torchkiln install {name}=={version} --build"
            "; otherwise give `torchkiln install` its folder, its git+URL or its --index",
        )
    if (path := known.source.get("path")) and not Path(path).exists():
        raise Failed(
            f"{name} was built from {path}, which is gone",
            "run `torchkiln install FOLDER` with its new place",
        )
    choices = _as_before(planned.wish.choices, known, installed)
    if known.index:
        offer = from_index.offer(pin, known.index, python, choices.variant, may_lack=False, may_build=False)
        planned.offers += [offer] if offer else []
        return
    build = LocalBuild(pin, known, choices, stack)
    build.name, build.replaces = name, installed
    if build.version and build.folder:  # to spare the compile
        build.require_the_installed_version(build.version)
    if unset := [
        one
        for one in known.unrecorded
        if not (settings.get(one) or one in choices.options.env or one in choices.config_settings)
    ]:
        report.warn(
            f"{name} was built with {', '.join(unset)} set, whose value is not kept; --env can pass it"
        )
    planned.add(build)


def _from_its_recipe(installed: Distribution, pin: Wanted) -> Origin | None:
    """Return the origin of the recipe that can rebuild an installed package, if there is one.

    A recipe for this very version stands for the package, unless that says that it came from elsewhere.
    """
    found = origin.of_recipe(pin)
    if (installed.info / "direct_url.json").exists() and b".whl" not in (
        installed.info / "direct_url.json"
    ).read_bytes():
        return None
    if found and (installed.info / BuildRecord.FILE).is_file():
        source = read_json(BuildRecord, installed.info / BuildRecord.FILE).recipe.get("source", {})
        return found if source.get("sha256") == found.source.get("sha256") else None
    return found


def _as_before(choices: BuildChoices, known: Origin, installed: Distribution) -> BuildChoices:
    """Repeat the first build's options, where the command line gives none."""
    options = replace(
        choices.options, env=known.env | choices.options.env, port=choices.options.port and known.port
    )
    # Another torch may have another CUDA, so only the choice of the CPU outlasts it.
    variant = choices.variant or (spelling.variant(known.variant) if known.variant == "cpu" else None)
    return replace(
        choices,
        options=options,
        earlier_archs=keeping.recorded_archs(installed),
        variant=variant,
        config_settings={**known.config_settings, **choices.config_settings},
    )
