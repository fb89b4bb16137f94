"""`torchkiln completion`"""

import argparse
import shlex

from torchkiln import report
from torchkiln.cli import commands
from torchkiln.recipes import load

_TAKE_RECIPES = ("install", "matrix", "build", "test", "bench", "pypi")
# Where no word fits, the shell completes file names.
_BASH = """_torchkiln() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} words=
  case "$COMP_CWORD ${{COMP_WORDS[1]}} ${{COMP_WORDS[COMP_CWORD-1]}} $word" in
{cases}
  esac
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _torchkiln torchkiln"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shell", choices=("bash", "zsh", "fish"), help="the shell whose start-up file reads the script"
    )


def run(args: argparse.Namespace) -> int:
    before = "autoload -U bashcompinit && bashcompinit\n" if args.shell == "zsh" else ""
    report.verbatim(_for_fish() if args.shell == "fish" else before + _for_bash())
    return 0


def _options(name: str) -> list[argparse.Action]:
    actions = commands.parser_for(name)._actions
    return [one for one in actions if one.option_strings and one.help != argparse.SUPPRESS]


def _arguments(name: str) -> list[str]:
    positional = (one for one in commands.parser_for(name)._actions if not one.option_strings)
    return [word for one in positional for word in one.choices or ()] + (
        list(load.shipped()) if name in _TAKE_RECIPES else []
    )


def _for_bash() -> str:
    cases = {"1\\ *": [*commands.COMMANDS, "--help", "--version"]}
    for name in commands.COMMANDS:
        options = _options(name)
        for option in (one for one in options if one.nargs != 0):
            pattern = "|".join(f"*\\ {name}\\ {flag}\\ *" for flag in option.option_strings)
            cases[pattern] = list(option.choices or ())
        cases[f"*\\ {name}\\ *\\ -*"] = [flag for one in options for flag in one.option_strings]
        cases[f"*\\ {name}\\ *\\ ?*"] = _arguments(name)
    lines = (f"    {pattern}) words={shlex.quote(' '.join(words))} ;;" for pattern, words in cases.items())
    return _BASH.format(cases="\n".join(lines))


def _for_fish() -> str:
    lines = []
    for name, command in commands.COMMANDS.items():
        lines.append(["-n", "__fish_use_subcommand", "-f", "-a", name, "-d", command.summary])
        chosen = ["-n", f"__fish_seen_subcommand_from {name}"]
        lines.append([*chosen, "-a", " ".join(_arguments(name))])
        for one in _options(name):
            flags = [
                word
                for flag in one.option_strings
                for word in ("-l" if flag[1] == "-" else "-s", flag.lstrip("-"))
            ]
            value = ["-x", "-a", " ".join(one.choices)] if one.choices else [] if one.nargs == 0 else ["-r"]
            lines.append([*chosen, *flags, *value, "-d", (one.help or "") % vars(one)])
    return "\n".join(f"complete -c torchkiln {shlex.join(words)}" for words in lines)
