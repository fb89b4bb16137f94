"""Which results stand, and that a catalogue survives being written and read."""

import json
from dataclasses import replace

import pytest
import tiny_index as tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from torchkiln.errors import BadInput
from torchkiln.index import catalogue, evidence, tree
from torchkiln.model import TestResult
from torchkiln.model.speed import CaseSpeed, SpeedResult

ENTRY = catalogue.Entry("whl/cpu/a-1+cpu.torch2.9-py3-none-any.whl", "0", 1, "wheel", "a", "1", "cpu", "2.9")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=4,
)


def run(day, outcome, gpu="A", level="kernels"):
    return TestResult("a.whl", "0", level, outcome, gpu=gpu, time=f"2026-01-0{day}")


def timed(day, passed, case="step"):
    return SpeedResult("a.whl", "0", "A", passed, (CaseSpeed(case, 1.0, 1.0),), time=f"2026-01-0{day}")


@pytest.mark.parametrize(
    ("results", "level", "fails"),
    [
        ([run(1, "skipped")], None, False),
        ([run(1, "passed"), run(2, "skipped")], "kernels", False),
        ([run(1, "failed"), run(2, "skipped")], None, True),
        ([run(1, "failed"), run(2, "passed")], "kernels", False),
        ([run(1, "passed"), run(2, "failed")], None, True),
        ([run(1, "passed"), run(1, "failed")], None, True),
        ([run(1, "failed"), run(2, "passed", gpu="B")], "kernels", True),
        ([run(1, "failed", gpu=None), run(2, "passed")], "kernels", False),
        ([run(1, "failed", level="full"), run(2, "passed")], "kernels", True),
        ([run(1, "passed", level="full"), run(2, "passed", level="import")], "full", False),
        ([timed(1, False), timed(2, True)], None, False),
        ([timed(1, False), timed(2, True, case="another script")], None, True),
    ],
)
def test_what_results_add_up_to_in_any_order(results, level, fails):
    for ordered in (results, results[::-1]):
        standing = evidence.standing(ordered)
        best = evidence.best_pass(standing)
        assert (best and best.level, any(map(evidence.has_failed, standing))) == (level, fails)


def test_a_rerun_takes_the_place_of_its_earlier_result_but_an_older_one_does_not(tmp_path):
    file = tiny.wheel(tmp_path)
    failure, success = tiny.result(file, outcome="failed"), tiny.result(file, time="2026-02-01T00:00:00Z")
    tree.add(tmp_path / "dist", file, results=[failure])
    assert tree.add(tmp_path / "dist", file, results=[success]).results == (success,)
    assert catalogue.entry_of(tree.add(tmp_path / "dist", file, results=[failure])).failures == ()


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.text(), st.lists(st.text(), max_size=2), st.sampled_from([None, True, False]), st.integers(0))
def test_a_catalogue_reads_back_as_written(summary, failures, abi, number):
    entry = replace(ENTRY, summary=summary, failures=tuple(failures), cxx11_abi=abi, build_number=number)
    assert catalogue.load(catalogue.dump([entry, ENTRY]), "here") == (entry, ENTRY)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.sampled_from(sorted(vars(ENTRY))), JSON)
def test_a_damaged_field_is_a_clear_error_or_is_kept(field, value):
    document = json.loads(catalogue.dump([ENTRY]))
    document["artifacts"][0][field] = value
    try:
        entries = catalogue.load(json.dumps(document).encode(), "here")
    except BadInput as error:
        assert error.fix
    else:
        assert catalogue.load(catalogue.dump(entries), "here") == entries


@pytest.mark.parametrize(
    "fields",
    [
        {"path": "whl/cpu/../../a.whl"},
        {"name": "../a"},
        {"variant": "../cpu"},
        {"archs": "all"},
        {"requires_python": "new"},
        {"path": "whl/cpu/a.whl"},
        {"format": "conda"},
    ],
)
def test_an_entry_cannot_lead_out_of_its_tree_or_hold_nonsense(fields):
    with pytest.raises(BadInput, match="damaged"):
        replace(ENTRY, **fields)
