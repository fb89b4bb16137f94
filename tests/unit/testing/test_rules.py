"""The rules of the test gate and the speed gate, on plain values."""

import json

import pytest

from torchkiln import formats
from torchkiln.errors import BadInput
from torchkiln.model.codec import to_json
from torchkiln.testing.job import top_level_modules
from torchkiln.testing.run_report import BenchmarkRun, RunReport
from torchkiln.testing.runner import levels, machine
from torchkiln.testing.runner.timing import suspects
from torchkiln.testing.speed import judge, samples


@pytest.mark.parametrize(
    ("code", "gpu", "image"),
    [
        ("sm_80 sm_86 sm_90 compute_80", "8.9", "cubin sm_86"),
        ("sm_86 compute_70 compute_86", "9.0", "PTX compute_86 through the JIT"),
        ("sm_86 compute_86", "8.0", None),
        ("sm_90a compute_90a", "10.0", None),
        ("sm_90 sm_90a", "9.0", "cubin sm_90a"),
        ("sm_100f sm_120", "10.3", "cubin sm_100f"),
    ],
)
def test_the_image_that_a_gpu_runs(code, gpu, image):
    assert machine.image(code.split(), gpu) == image


def test_junit_counts_cases_and_not_claims(tmp_path):
    file = tmp_path / "result"
    file.write_text(
        '<testsuites><testsuite tests="99" failures="0"><properties><property name="image" value="sm_90"/>'
        '</properties><testcase name="a"/><testcase name="b"><skipped message="no GPU"/></testcase>'
        '<testcase name="c"><error message="boom"/></testcase></testsuite></testsuites>'
    )
    assert levels.read_junit(file) == levels.JUnitReport(1, ["c: boom"], ["b: no GPU"], ["sm_90"])
    file.write_text("<testsuite")
    assert levels.read_junit(file) is None


@pytest.mark.parametrize(
    ("members", "format", "modules"),
    [
        ("ops/__init__.py ops/a.py ops/_C.so ops.libs/x.so ops-1.dist-info/RECORD", "wheel", ["ops"]),
        ("ops_cuda.cpython-312-x86_64-linux-gnu.so ops.py tests/__init__.py", "wheel", ["ops", "ops_cuda"]),
        ("space/ops/__init__.py space/ops/a.py", "wheel", ["space.ops"]),
        ("ops-1.data/platlib/ops/__init__.py ops-1.data/scripts/run.py", "wheel", ["ops"]),
        ("lib/python3.9/site-packages/ops/__init__.py info/test/run_test.py", "conda", ["ops"]),
    ],
)
def test_what_is_imported_by_default(members, format, modules):
    assert top_level_modules(filter(None, map(formats.of(format).site_path, members.split()))) == modules


def timing(name, *rounds, device="cuda:0", gpu="H100", **fields):
    written = [{"schema": 1, "cases": [{"name": "step", "device": device, "seconds": one}]} for one in rounds]
    return BenchmarkRun(name, name, "x", name, "EPYC", tuple(written), gpu, **fields)


def verdicts(*timings, baseline=(), script=""):
    comparisons = judge.compare(samples.gather(timings), baseline)
    return {one.artifact: one.passed for one in judge.verdicts(comparisons, script, "")}


@pytest.mark.parametrize(
    ("rounds", "verdict"),
    [
        ([[1.24, 1.25, 1.25]], True),
        ([[1.27, 1.28, 1.29]], False),
        ([[9, 9, 9], [1, 1, 1], [9, 9, 9]], True),  # two rounds were disturbed
        ([[1, 1, 50]], True),  # one sample was
        ([[0.9, 20, 20, 20, 20]], False),  # one lucky sample saves nothing
        ([[0.9, 0.9, 1.5, 1.6, 1.7]], None),  # too noisy to tell: no verdict, and no pass
    ],
)
def test_the_limit_and_noise(rounds, verdict):
    assert verdicts(timing("best", [0.99, 1, 1.01]), timing("other", *rounds)).get("other") is verdict


def test_a_disturbed_round_of_the_best_hides_no_outlier():
    assert verdicts(timing("best", [1], [30], [1]), timing("slow", [2], [2], [2])) == {
        "best": True,
        "slow": False,
    }


def test_one_lucky_round_of_the_best_condemns_nobody():
    assert "same" not in verdicts(timing("best", [1], [1.4], [1.5]), timing("same", [1.4], [1.5], [1.4]))


def test_extra_rounds_go_to_those_whom_noise_could_have_put_over_the_limit():
    times = {"best": [1], "near": [1.2], "doubtful": [1.5], "hopeless": [20], "broken": "?"}
    assert suspects([vars(timing(name, seconds)) for name, seconds in times.items()], 1.25) == {"doubtful"}


def test_only_the_same_device_is_compared_and_alone_is_no_pass():
    assert verdicts(timing("a", [1]), timing("b", [9], gpu="T4"), timing("c", [50], device="cpu")) == {}


def test_cpu_cases_under_a_host_build_are_not_the_artifacts_own():
    assert samples.gather([timing("a", [1], device="cpu", hosted=True)]) == []


@pytest.mark.parametrize("saved", [True, False])
def test_a_baseline_catches_a_slowdown_of_every_variant(tmp_path, saved):
    old, now = timing("old", [1, 1]), [timing("a", [2, 2]), timing("b", [2, 2])]
    file = tmp_path / "baseline.json"
    file.write_text(json.dumps(to_json(RunReport("", (), (old,))) if saved else old.rounds[0]))
    assert verdicts(*now) == {"a": True, "b": True}
    assert verdicts(*now, baseline=samples.read_baseline(file, now)) == {"a": False, "b": False}


@pytest.mark.parametrize("seconds", [[0], [-1], [float("nan")], ["fast"], 1.0, [10**400]])
def test_times_that_are_none_are_refused(seconds):
    with pytest.raises(BadInput, match="the benchmark of a"):
        samples.gather([timing("a", seconds)])
