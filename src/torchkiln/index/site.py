"""The two pages for people: the picker, and the table of every artifact. Neither links to an artifact."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import jinja2

from torchkiln import report
from torchkiln.index import catalogue, evidence, instructions, layout
from torchkiln.index.catalogue import Entry, Pace, version_order
from torchkiln.index.instructions import Step
from torchkiln.variants import table

# Stands for the tree's URL, which only the reader's browser knows.
ROOT = "https://THIS-SITE"


@dataclass(frozen=True)
class Row:
    entry: Entry
    pythons: tuple[str, ...]
    tests: str
    alarming: bool

    @property
    def driver(self) -> str:
        cuda = table.cuda(self.entry.variant)
        return cuda.driver if cuda else ""


@dataclass(frozen=True)
class Choice:
    """What the picker shows for one package, torch, variant and format (and Python, for conda)."""

    row: Row  # the least tested of its files
    pythons: tuple[str, ...]
    steps: list[Step]


@dataclass(frozen=True)
class Chart:
    name: str
    device: str
    bars: list[tuple[Entry, Pace]]

    @property
    def longest(self) -> float:
        return max(1.5, *(pace.ratio for _, pace in self.bars))


def render(entries: Sequence[Entry]) -> dict[str, bytes]:
    vouchers = catalogue.vouchers(entries)
    shown = sorted((entry for entry in entries if not entry.yanked), key=_age, reverse=True)
    rows = [_row(entry, vouchers[entry.path]) for entry in sorted(shown, key=lambda entry: entry.name)]
    groups = _newest(rows)
    landing = {
        "choices": [_choice(group) for group in groups],
        "charts": _charts([row.entry for group in groups for row in group]),
        "names": list(dict.fromkeys(row.entry.name for row in rows)),
        "count": len(rows),
    }
    return {
        layout.TABLE: _templates().get_template(layout.TABLE).render(rows=rows).encode(errors="replace"),
        layout.PAGE: _templates().get_template(layout.PAGE).render(landing).encode(errors="replace"),
    }


def _row(entry: Entry, voucher: Entry) -> Row:
    lacking = catalogue.lacks_tests(entry, voucher)
    if entry.failures:
        tests = "; ".join(entry.failures)
    elif lacking:
        passed = f"passed {voucher.level} only" if voucher.level else "no test passed"
        tests = f"untested: {passed}, and its recipe requires {entry.require}"
    elif voucher.level:
        tests = voucher.level + (f" on {voucher.tested_on}" if voucher.tested_on else "")
        if voucher is not entry:
            tests += f" (its Python {instructions.python_range(instructions.pythons_of(voucher))} build)"
    else:
        tests = "untested"
    alarming = bool(entry.failures) or lacking or not voucher.level
    return Row(entry, instructions.pythons_of(entry), tests, alarming)


def _newest(rows: list[Row]) -> list[list[Row]]:
    """For each choice, the files of its newest version: the highest build of each Python."""
    groups: dict[object, list[Row]] = {}
    for row in rows:
        entry = row.entry
        key = entry.name, entry.torch, entry.variant, entry.format == "conda" and row.pythons
        group = groups.setdefault(key, [row])
        if entry.version == group[0].entry.version and all(row.pythons != other.pythons for other in group):
            group.append(row)
    return list(groups.values())


def _choice(group: list[Row]) -> Choice:
    entry = group[0].entry
    pythons = tuple(sorted({python for row in group for python in row.pythons}, key=table.numbers))
    if entry.format == "conda":
        steps = instructions.conda_steps(entry, ROOT)
    else:
        steps = instructions.wheel_steps(entry, ROOT, pythons)
    return Choice(
        min(group, key=lambda row: (not row.alarming, evidence.rank(row.entry.level))), pythons, steps
    )


def _charts(entries: list[Entry]) -> list[Chart]:
    charts: dict[tuple[str, str], Chart] = {}
    for entry in entries:
        for pace in entry.paces:
            chart = charts.setdefault((entry.name, pace.device), Chart(entry.name, pace.device, []))
            chart.bars.append((entry, pace))
    return list(charts.values())


def _age(entry: Entry) -> tuple[object, ...]:
    cuda = 0 if entry.variant == table.CPU else int(entry.variant[2:])
    wheel = entry.format == "wheel"
    return wheel, table.numbers(entry.torch), cuda, version_order(entry.public_version), entry.build_number


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("torchkiln.index"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(root=ROOT, generator=layout.GENERATOR)
    templates.filters.update(size=report.size, python_range=cache(instructions.python_range))
    return templates
