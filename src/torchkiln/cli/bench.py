"""`torchkiln bench`: time every variant, and fail on an outlier."""

import argparse
from pathlib import Path

from torchkiln import report
from torchkiln.build.sources import stage
from torchkiln.cli import selectors
from torchkiln.errors import BadInput, Failed
from torchkiln.model.codec import to_json
from torchkiln.model.evidence import SPEED_LIMIT
from torchkiln.store import atomic
from torchkiln.testing import bundle, selection
from torchkiln.testing.run_report import take_back
from torchkiln.testing.speed import display, gate, samples


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selectors.add_arguments(parser)
    parser.add_argument("--baseline", type=Path, metavar="FILE", help="compare with an earlier run too")
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep this run, as a later --baseline")
    parser.add_argument("--script", type=Path, metavar="FILE", help="time this Python script instead")
    parser.add_argument("--rounds", type=int, metavar="N", help="turns of each artifact (default: 3)")
    way = parser.add_mutually_exclusive_group()
    way.add_argument(
        "--bundle", type=Path, metavar="DIR", help="write a folder that runs offline on a GPU host"
    )
    way.add_argument("--results", type=Path, metavar="FILE", help="judge a bundle's timings")
    parser.add_argument("--json", action="store_true", help="print the verdicts as one JSON object")


def run(args: argparse.Namespace) -> int:
    _check(args)
    if args.results:
        outcome = take_back(args.results, args.dist)
    else:
        chosen = selection.chosen(args.dist, selectors.recipes(args), selectors.selection(args))
        jobs = gate.timeable(chosen, args.script)
        with stage.each_once() as source_of:
            if args.bundle:
                bundle.write(args.bundle, "bench", args.dist, jobs, source_of, args.script).show(
                    as_json=args.json
                )
                return 0
            outcome = gate.time_here(args.dist, jobs, source_of, args.script, args.rounds or 3)
    conclusion = gate.conclude(args.dist, outcome, args.baseline)
    if args.save:
        atomic.write_json(args.save, to_json(outcome))
    if args.json:
        verdicts = to_json(conclusion.verdicts)
        report.result_json({"ok": conclusion.passed, "results": verdicts, "problems": conclusion.problems})
    else:
        display.show(conclusion.comparisons)
        _summarise(conclusion)
    return int(not conclusion.passed)


def _check(args: argparse.Namespace) -> None:
    if args.rounds is not None and args.rounds < 1:
        raise BadInput(f"--rounds is {args.rounds}", "give 1 or more")
    if args.bundle and (args.baseline or args.save or args.rounds):
        raise BadInput(
            "--bundle times nothing yet",
            "give --rounds to its run.py, and --baseline or --save with --results",
        )
    if args.results and (args.script or args.rounds):
        raise BadInput(
            "--results times nothing more", "give --script with --bundle, and --rounds to its run.py"
        )
    if args.baseline:
        # A wrong path should not cost a whole run.
        samples.read_baseline(args.baseline, ())


def _summarise(conclusion: gate.Conclusion) -> None:
    for problem in conclusion.problems:
        report.error(Failed(problem))
    if slow := dict.fromkeys(verdict.artifact for verdict in conclusion.verdicts if not verdict.passed):
        report.error(
            Failed(f"the speed gate stops {', '.join(slow)}", "mend the slow kernel, and build again")
        )
    elif conclusion.passed and conclusion.verdicts:
        report.result(f"The speed gate passed: nothing is over {SPEED_LIMIT}x slower than the best.")
    elif conclusion.passed:
        report.warn("no two artifacts ran the same case, so no verdict is kept; add a variant or --baseline")
