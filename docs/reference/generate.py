"""Write the pages of this folder from the source: python docs/reference/generate.py"""

import argparse
import html
import re
import sys
import tomllib
from pathlib import Path

import torchkiln
from torchkiln.cli import commands
from torchkiln.inject.compiler.advice import find
from torchkiln.inject.compiler.porting import SYMPTOMS
from torchkiln.inject.ports import sections, table
from torchkiln.recipes import keys
from torchkiln.toolchain import advice

HERE, SOURCE = Path(__file__).parent, Path(torchkiln.__file__).parent
FACTS = tomllib.loads((HERE / "facts.toml").read_text(encoding="utf-8"))
NOTICE = "<!-- Written by generate.py. Edit the source or facts.toml, and run `nox -s docs`. -->"


def plain(text):
    """Keep a message's `code`, and let nothing else in it act as Markdown or HTML."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = (re.sub(r"([_*\[|])", r"\\\1", html.escape(one, quote=False)) for one in parts[::2])
    return "".join(parts)


def heading(error):
    return f"### `` {error.splitlines()[0]} ``"


def in_source(pattern):
    return {one for file in SOURCE.rglob("*.py") for one in re.findall(pattern, file.read_text("utf-8"))}


def require_listed(found, kind):
    if missing := sorted(found - FACTS[kind].keys()):
        sys.exit(f"facts.toml lacks these {kind}: {', '.join(missing)}")


def command_page():
    yield "# Commands"
    yield "For Tab completion, see [`completion`](#completion)."
    for title, group in commands.GROUPS.items():
        yield f"## {title}"
        for name, command in group.items():
            yield f"### {name}"
            yield f"{plain(command.summary[0].upper() + command.summary[1:])}."
            yield f"```sh\n{commands.example(name)}\n```"
            yield from FACTS["commands"].get(name, ())
            actions = commands.parser_for(name)._actions
            shown = [one for one in actions if one.dest != "help" and one.help != argparse.SUPPRESS]
            rows = (f"| {spelling(one)} | {plain((one.help or '') % vars(one))} |" for one in shown)
            yield "\n".join(["| argument | meaning |", "|---|---|", *rows])


def spelling(action):
    values = [] if action.nargs == 0 else action.choices or (action.metavar or action.dest.upper()).split("|")
    flags = ", ".join(f"`{one}`" for one in action.option_strings)
    return f"{flags} {' or '.join(f'`{one}`' for one in values)}".strip()


def settings_page():
    require_listed(in_source(r'\("(TORCHKILN_(?!ACTIVE|BUILD_)\w+)"'), "settings")
    yield "# Settings"
    yield "These are environment variables. One that is blank counts as unset."
    rows = (f"| `{name}` | {meaning} |" for name, meaning in FACTS["settings"].items())
    yield "\n".join(["| variable | meaning |", "|---|---|", *rows])


def recipe_page():
    def rows(of):
        listed = (f"| `{name}` | {plain(key['description'])} |" for name, key in of.items())
        return "\n".join(["| key | meaning |", "|---|---|", *listed])

    yield "# Recipe keys"
    yield "These are the keys of [a recipe](../recipes.md), and of `[tool.torchkiln]` in `pyproject.toml`."
    tables = {name: key.get("anyOf", [key])[0].get("properties") for name, key in keys.TOP.items()}
    yield rows({name: key for name, key in keys.TOP.items() if not tables[name]})
    for name in filter(tables.get, tables):
        yield f"## {name}"
        yield plain(keys.TOP[name]["description"])
        yield rows(tables[name])


def ports_page():
    require_listed(set(table.PORTS), "ports")
    yield "# Ports"
    yield "Each port gives [old code](../old-code.md) back something that was removed."
    for port in table.PORTS:
        gives, since = FACTS["ports"][port]
        yield f"## {port}"
        yield f"- What it gives back or does: {gives}\n- Needed from: {since}"
        listed = (name for name, section in sections.by_name().items() if section.port == port)
        # The other sections have names of torchkiln's own.
        if names := [one for one in listed if one not in SYMPTOMS.values() and "torchkiln" not in one]:
            yield "Every name: " + " ".join(f"`{name}`" for name in names)


def troubleshooting_page():
    require_listed({*keys.FINDING_CODES, *in_source(r'Finding\(\s*"([a-z-]+)"')}, "findings")
    findings = FACTS["findings"]
    yield "# Troubleshooting"
    yield "Search this page for the words of your error."
    yield "## It does not import or run"
    yield "[`torchkiln doctor`](../doctor.md) finds which cause it is, and prints the command that fixes it."
    for code, finding in findings.items():
        for error in finding.get("says", ()):
            yield heading(error)
            yield f"The finding is `{code}`. {finding['meaning']}"
            yield finding["fix"]
    yield "## It does not compile"
    yield "First try `torchkiln install`, whose toolchain and [ports](ports.md) prevent many of these."
    for stated in advice.stated():
        known = find([advice.described(stated, "PROJECT", has_recipe=False)], stated["says"], stated["says"])
        if not known:
            sys.exit(f"known_failures.toml: this does not match its row: {stated['says']}")
        yield heading(stated["says"])
        yield f"Cause: {plain(known.cause)}."
        yield f"Fix: {plain(known.fix)}"
    yield "## Findings"
    yield "These come from [`audit`](../audit.md), [`doctor`](../doctor.md) and `build`."
    listed = (
        f"| `{code}` | {one['severity']} | {one['meaning']} |" for code, one in sorted(findings.items())
    )
    yield "\n".join(["| code | severity | meaning |", "|---|---|---|", *listed])


def pages():
    writers = {
        "commands.md": command_page,
        "settings.md": settings_page,
        "recipe-keys.md": recipe_page,
        "ports.md": ports_page,
        "troubleshooting.md": troubleshooting_page,
    }
    return {HERE / name: "\n\n".join([*write(), NOTICE]) + "\n" for name, write in writers.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text, encoding="utf-8")
