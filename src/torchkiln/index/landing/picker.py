"""The data that `picker.js` works on."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torchkiln.formats import instructions, project_files
from torchkiln.formats.instructions import InstallPlan, Step
from torchkiln.index.landing import facts, from_source, offers
from torchkiln.index.landing.facts import GpuAnswer
from torchkiln.index.landing.offers import Offer
from torchkiln.model.codec import to_json
from torchkiln.model.variant import Variant
from torchkiln.model.versions import numbers

# Stands for the tree's host and folder, which only the reader's browser knows.
SITE = "THIS-SITE"
# With these in place of a name and a version, all packages share one text for a torch and variant.
_NAME, _VERSION = "\ue000", "\ue001"

Tools = tuple[tuple[str, tuple[Step, ...]], ...]
Value = TypeVar("Value", bound=Hashable)


@dataclass(frozen=True)
class FactSheet:
    """What is listed below an offer's commands. Most offers share theirs with others."""

    pythons: tuple[str, ...]
    machine: str
    variant: Variant
    gpus: GpuAnswer
    tests: str
    state: str
    notes: tuple[str, ...]
    is_prerelease: bool
    newer: str


class _Numbering(dict[Value, int], Generic[Value]):
    def __missing__(self, value: Value) -> int:
        return self.setdefault(value, len(self))


def sheet(offer: Offer) -> FactSheet:
    plan, file = offer.plan, offer.facts
    return FactSheet(
        pythons=plan.pythons,
        machine=plan.platform.machine,
        variant=plan.variant,
        gpus=file.gpus_beside((plan.torch,), plan.variant),
        tests=file.tests,
        state=file.state,
        notes=file.notes,
        is_prerelease=offers.is_prerelease(offer.artifact),
        newer=offer.newer,
    )


def tools(plan: InstallPlan, root: str, with_files: bool = True) -> Tools:
    """Return the steps for each tool. The one that every reader needs comes first."""
    steps = sorted(instructions.install_steps(plan, root), key=lambda step: step.optional)
    commands = ("pip" if plan.pip_installs else "conda", tuple(steps))
    files = project_files.by_tool(plan, root) if with_files else {}
    return (commands, *((tool, (step,)) for tool, step in files.items()))


def data(offered: Sequence[Offer], draw: Callable[[FactSheet], str]) -> dict[str, Any]:
    texts, sheets = _Numbering[Tools](), _Numbering[FactSheet]()

    def steps(plan: InstallPlan) -> int:
        # Over plain HTTP, pip needs one more option. The script drops it elsewhere.
        return texts[_blank(tools(plan, f"http://{SITE}"), plan)]

    def entry(package: str, plan: InstallPlan, parts: Sequence[Offer]) -> dict[str, Any]:
        patches = {version: steps(own) for version, own in plan.earlier_patches.items()}
        return {
            "package": package,
            "torch": plan.torch,
            "variant": str(plan.variant),
            "platform": plan.platform.machine,
            "python": "" if plan.pip_installs else "".join(plan.pythons[:1]),
            "steps": steps(plan),
            **({"patches": patches} if patches else {}),
            "parts": [(one.artifact.name, one.artifact.version, sheets[sheet(one)]) for one in parts],
            **(
                {"after": max((one.artifact.torch for one in parts), key=numbers)}
                if plan.torch == facts.LATER
                else {}
            ),
        }

    entries = [entry(offer.artifact.name, offer.plan, [offer]) for offer in offered]
    entries += [entry(offers.ALL, plan, parts) for plan, parts in offers.families(offered)]
    summaries: dict[str, str] = {}
    for offer in offered:
        summaries[offer.artifact.name] = summaries.get(offer.artifact.name) or offer.artifact.summary
    return {
        "site": SITE,
        "later": facts.LATER,
        "offers": entries,
        "steps": [{tool: list(map(vars, steps)) for tool, steps in text} for text in texts],
        "sheets": list(map(draw, sheets)),
        "summaries": summaries,
        "sources": to_json(from_source.by_package(offer.artifact for offer in offered)),
    }


def _blank(steps: Tools, plan: InstallPlan) -> Tools:
    first = plan.artifacts[0]

    def blank(text: str) -> str:
        return text.replace(first.version, _VERSION).replace(first.name, _NAME)

    return tuple(
        (tool, tuple(Step(blank(step.purpose), blank(step.command), step.optional) for step in listed))
        for tool, listed in steps
    )
