"""Whatever a maintainer does, and in whatever order, the gate keeps its promises."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support.maintainer import Project, sha256

SECONDS = {"cu128": 3.0, "cu130": 1.0}
SIBLINGS = [("cu130", "3.11"), ("cu130", "3.12")]
EVERY_CELL = [("cpu", "3.11"), ("cu128", "3.11"), *SIBLINGS]
CELLS = st.sampled_from(EVERY_CELL)
CLOCKS = st.sampled_from(["2020-01-01T00:00:00Z", "2999-01-01T00:00:00Z", "yesterday"])


class Maintainer(RuleBasedStateMachine):
    """Each move ends by asking the gate about the files that it touched."""

    def __init__(self, kiln, mock, parent):
        super().__init__()
        self.kiln, self.mock = kiln, mock
        self.project = Project(kiln, mock, Path(tempfile.mkdtemp(dir=parent)))
        self.edits = self.tests = 0
        # What the documentation says of each wheel.
        self.stale = set()  # cells
        self.failures = set()  # (sha256, check)
        self.passes = set()  # (sha256, check), in dist/ and under today's tests
        self.published = {}  # every name that the site has ever had, with its hash
        self.ever_failed = set()
        self.yanked = set()
        self.reports = []

    def wheel(self, cell):
        return self.project.wheel(*cell)

    def is_sound(self, cell):
        return cell not in self.stale and all(one != sha256(self.wheel(cell)) for one, _ in self.failures)

    def is_tested(self, cell):
        def checks(of):
            return {check for one, check in self.passes if one == sha256(self.wheel(of))}

        on_gpu = any(checks(one) & {"A", "B"} for one in (SIBLINGS if cell in SIBLINGS else [cell]))
        return bool(checks(cell) & {"smoke", None}) and (on_gpu or cell[0] == "cpu")

    def ask_the_gate(self, cell, dist=None):
        """About a new destination, where no earlier move has taken the name."""
        only = ("--dry-run", "--only", self.wheel(cell).name)
        waived = self.project.publish(*only, "--allow-untested", to="nowhere", source=dist)
        assert waived.status == 0 or not self.is_sound(cell), f"sound bytes were refused: {waived.err}"
        assert waived.status == 1 or cell not in self.stale, "a stale build would be published"
        assert waived.status == 1 or self.is_sound(cell), "bytes with a failure would be published"
        if waived.status == 0 and not self.is_tested(cell):
            # Siblings go together, since one's pass counts only where it is published too.
            strict = self.project.publish("--dry-run", "--only", f"*{cell[0]}*", to="nowhere", source=dist)
            assert strict.status == 1, "an untested file would be published"

    def run_build(self, cell, smoke, *, compiles=True):
        runs, before = self.mock.runs, set(map(sha256, self.project.dist.glob("whl/*/*.whl")))
        status = self.project.build(*cell, smoke=smoke, compiles=compiles).status
        assert status == (not compiles or (smoke == "failed" and self.mock.runs > runs))
        if self.mock.runs > runs:
            self.note(sha256(self.mock.built), "smoke", passes=not status)
        is_delivered = compiles and (not status or sha256(self.mock.built) in before)
        (self.stale.discard if is_delivered else self.stale.add)(cell)

    def note(self, built, check, *, passes):
        (self.failures.discard if passes else self.failures.add)((built, check))
        self.ever_failed |= set() if passes else {built}
        (self.passes.add if passes else self.passes.discard)((built, check))

    def take_in(self, file, command="test"):
        self.reports.append((file, command))
        assert self.project.take_in(file, command).status in (0, 1)

    @initialize()
    def build_everything(self):
        for cell in EVERY_CELL:
            self.run_build(cell, "passed")

    @rule(cell=CELLS, step=st.sampled_from([0, 1, -1]), smoke=st.sampled_from(["passed", "failed", None]))
    def edit_and_build(self, cell, step, smoke):
        self.edits = max(self.edits + step, 0)
        self.project.write_source(self.edits)
        self.run_build(cell, smoke)
        self.ask_the_gate(cell)

    @rule(cell=CELLS)
    def fail_to_rebuild(self, cell):
        self.run_build(cell, None, compiles=False)
        self.ask_the_gate(cell)

    @rule()
    def test_one_python_and_not_its_sibling(self):
        self.edit_and_build(SIBLINGS[0], 1, "passed")
        self.test(SIBLINGS[0], "A", True, "")
        self.edit_and_build(SIBLINGS[1], 0, None)

    @rule()
    def delete_dist(self):
        shutil.rmtree(self.project.dist)
        # A pass that cleared a failure comes back with it, so only a file that had none is surely untested.
        self.passes = {one for one in self.passes if one[0] in self.ever_failed}
        for cell in EVERY_CELL:
            self.run_build(cell, None)
        for cell in EVERY_CELL:
            self.ask_the_gate(cell)

    @rule(cell=CELLS)
    def edit_the_recipe(self, cell):
        self.tests += 1
        self.project.write_recipe(test=f'imports = ["tiny", "edition{self.tests}"]\ncommand = ["test"]')
        self.passes.clear()
        self.ask_the_gate(cell)

    @rule(cell=CELLS, gpu=st.sampled_from([None, "A", "B"]), passes=st.booleans(), time=CLOCKS)
    def test(self, cell, gpu, passes, time):
        file, gpu = self.wheel(cell), gpu if cell[0] != "cpu" else None
        self.take_in(self.project.run_tests(file, "passed" if passes else "failed", gpu=gpu, time=time))
        self.note(sha256(file), gpu, passes=passes)
        if passes and gpu and not self.tests:
            self.passes.add((sha256(file), None))  # with no `command`, the whole suite shows the import
        self.ask_the_gate(cell)

    @rule(cell=CELLS, times=st.tuples(CLOCKS, CLOCKS))
    def take_in_results_out_of_order(self, cell, times):
        self.test(cell, None, True, "")
        earlier = self.project.run_tests(self.wheel(cell), "passed", time=times[0])
        self.test(cell, None, False, times[1])
        self.take_in(earlier)
        self.ask_the_gate(cell)

    @rule(time=CLOCKS)
    def bench(self, time):
        timings = []
        for variant, seconds in SECONDS.items():
            file, case = self.project.wheel(variant), {"name": "step", "device": "cuda", "seconds": [seconds]}
            facts = {"artifact": file.name, "sha256": sha256(file), "recipe": "tiny", "label": variant}
            timings.append({**facts, "cpu": "", "gpu": "A", "rounds": [{"schema": 1, "cases": [case]}]})
        self.take_in(self.project.report(time=time, timings=timings), "bench")
        self.failures.add((sha256(self.project.wheel("cu128")), "speed"))
        self.ask_the_gate(("cu128", "3.11"))

    @precondition(lambda self: self.reports)
    @rule(number=st.integers(0, 9), cell=CELLS)
    def take_in_an_old_file_again(self, number, cell):
        self.project.take_in(*self.reports[number % len(self.reports)])
        assert self.is_sound(cell) or self.project.publish("--dry-run", to="nowhere").status == 1

    @rule(as_tree=st.booleans(), cell=CELLS)
    def add_a_copy_back(self, as_tree, cell):
        """Through another workspace, as a workflow's jobs do."""
        dist, other = self.project.dist, Path(tempfile.mkdtemp(dir=self.project.folder))
        sources = [dist] if as_tree else {self.wheel(one).parent for one in EVERY_CELL}
        assert self.kiln("index", "--add", *sources, "--dist", other).status == 0
        self.ask_the_gate(cell, other)
        assert self.kiln("index", "--add", other, "--dist", dist).status == 0

    @rule(cell=CELLS)
    def publish(self, cell):
        self.publishes(cell)

    def publishes(self, cell):
        file = self.wheel(cell)
        status = self.project.publish("--only", file.name, "--allow-untested").status
        is_free = self.published.get(file.name, sha256(file)) == sha256(file)
        assert status == 0 or not (is_free and self.is_sound(cell)), "sound bytes were refused"
        assert status == 1 or file.name in self.published or self.is_sound(cell), "unsound bytes went out"
        self.a_published_name_keeps_its_bytes()
        return status == 0

    @precondition(lambda self: self.published)
    @rule(cell=CELLS, has_mark=st.booleans())
    def add_at_the_destination(self, cell, has_mark):
        if not has_mark:
            (self.project.site / ".torchkiln-published").unlink(missing_ok=True)
        file = self.wheel(cell)
        self.kiln("index", "--add", file, "--dist", self.project.site)
        is_new = self.project.there(file).exists() and file.name not in self.published
        assert not is_new or (self.is_sound(cell) and self.is_tested(cell)), "it went around the gate"

    @precondition(lambda self: self.published)
    @rule(cell=CELLS)
    def build_at_the_destination(self, cell):
        assert self.project.build(*cell, smoke=None, dist=self.project.site).status == 2

    @rule(cell=CELLS, suffix=st.sampled_from(["", ".json", ".metadata"]), deletes=st.booleans())
    def damage_the_destination(self, cell, suffix, deletes):
        if self.publishes(cell) and self.wheel(cell).name not in self.yanked:
            file = Path(f"{self.project.there(self.wheel(cell))}{suffix}")
            sound = file.read_bytes()
            file.unlink() if deletes else os.truncate(file, 0)
            self.project.publish("--only", self.wheel(cell).name, "--allow-untested")
            assert file.exists() and file.read_bytes() == sound, "damage was not repaired"

    @rule(cell=CELLS, yanks=st.booleans())
    def mirror(self, cell, yanks):
        site, mirror = self.project.site, self.project.folder / "mirror"
        if not self.publishes(cell):
            return
        if yanks:
            assert self.kiln("yank", site, self.wheel(cell).name).status == 0
            self.yanked.add(self.wheel(cell).name)
        files = {file.relative_to(site): sha256(file) for file in site.glob("whl/*/*.whl")}
        failing = {path.name for path, built in files.items() for one, _ in self.failures if one == built}
        done = self.project.publish("--allow-untested", to=mirror, source=site)
        assert done.status == bool(failing - self.yanked), done.err
        for path, built in files.items() if not done.status else ():
            assert (mirror / path).exists() and sha256(mirror / path) == built, "a mirror lacks a file"
            is_listed = self.project.listed(self.project.dist / path, mirror)
            assert is_listed == (path.name not in self.yanked), "a mirror lacks a yank"

    @invariant()
    def a_published_name_keeps_its_bytes(self):
        for file in self.project.site.glob("whl/*/*.whl"):
            assert self.published.setdefault(file.name, sha256(file)) == sha256(file), "a name changed"

    def teardown(self):
        shutil.rmtree(self.project.folder)


@pytest.mark.usefixtures("scratch")
@pytest.mark.parametrize("count", [8, pytest.param(40, marks=pytest.mark.slow)])
def test_any_sequence(count, kiln, mock_compiler, tmp_path):
    quick = settings(
        max_examples=count, stateful_step_count=20, derandomize=True, database=None, deadline=None
    )
    run_state_machine_as_test(lambda: Maintainer(kiln, mock_compiler, tmp_path), settings=quick)
