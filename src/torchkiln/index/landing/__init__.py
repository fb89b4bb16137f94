"""The two pages for people: the picker, and the table of every file.

Both mix variants, so neither may hold a link to a file that pip or uv would follow.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import jinja2

from torchkiln import report
from torchkiln.formats import instructions
from torchkiln.index import shared_results
from torchkiln.index.landing import facts, gpu_models, offers, picker
from torchkiln.model import layout
from torchkiln.model.artifact import Artifact, SlowestCase, version_order
from torchkiln.model.versions import numbers, python_range

# Without JavaScript, a page with more offers than this lists only their commands.
_FULLY_LISTED = 200


@dataclass(frozen=True)
class Chart:
    name: str
    device: str
    bars: list[tuple[Artifact, SlowestCase]]

    @property
    def longest(self) -> float:
        return max(1.5, *(case.ratio for _, case in self.bars))


def render(artifacts: Sequence[Artifact]) -> dict[str, bytes]:
    best = shared_results.best_tested(artifacts)
    shown = sorted((artifact for artifact in artifacts if not artifact.yanked), key=_age, reverse=True)
    files = [facts.of(one, best[one.path]) for one in sorted(shown, key=lambda artifact: artifact.name)]
    offered = offers.of(files)
    versions = {(offer.artifact.name, offer.artifact.version) for offer in offered}
    sheet = _templates().get_template("sheet.html")
    draw = cache(lambda found: sheet.render(sheet=found))
    landing = {
        "offers": offered,
        "data": picker.data(offered, draw),
        "draw": draw,
        "in_full": len(offered) <= _FULLY_LISTED,
        "charts": _charts(one for one in shown if (one.name, one.version) in versions),
        "count": len(files),
    }
    cells = _templates().get_template("cells.html")
    listing = {
        "files": files,
        "cells": cache(lambda **shared: cells.make_module(shared)),
        "gpu_patterns": gpu_models.PATTERNS,
    }
    return _constraints(shown, offered) | {
        name: _templates().get_template(name).render(values).encode(errors="replace")
        for name, values in ((layout.TABLE, listing), (layout.PAGE, landing))
    }


def _constraints(artifacts: Sequence[Artifact], offered: Sequence[offers.Offer]) -> dict[str, bytes]:
    """Return the files that the page's commands name, and those that `build` prints."""
    plans = [*(offer.plan for offer in offered), *(plan for plan, _ in offers.families(offered))]
    plans += [earlier for plan in plans for earlier in plan.earlier_patches.values()]
    plans += map(instructions.own_plan, artifacts)
    return {path: content for plan in plans for path, content in plan.constraints.items()}


def _charts(artifacts: Iterable[Artifact]) -> list[Chart]:
    charts: dict[tuple[str, str], Chart] = {}
    for artifact in artifacts:
        for case in artifact.slowest_cases:
            chart = charts.setdefault((artifact.name, case.device), Chart(artifact.name, case.device, []))
            chart.bars.append((artifact, case))
    return list(charts.values())


def _age(one: Artifact) -> tuple[object, ...]:
    return one.format, numbers(one.torch), one.variant, version_order(one.public_version), one.build_number


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.globals.update(site=picker.SITE, later=facts.LATER, generator=layout.GENERATOR)
    templates.filters.update(
        size=report.size,
        python_range=cache(python_range),
        variant_name=facts.variant_name,
        sheet=picker.sheet,
        tools=picker.tools,
    )
    return templates
