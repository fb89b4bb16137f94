"""Small programs get the same kernels, symbols and results from a fast compile as from a plain one."""

import random
import re
import shutil

import pytest

from support.command import REPOSITORY
from support.composed import CONSTRUCTS, FOR_THE_HOST, compose, outcome
from support.seeds import seeds

FLAGS = ("-w", "-Wall", "-g", "-fvisibility=hidden", "-fno-inline", "-ffunction-sections", "-fno-rtti")


def compare(folder, source, names, **options):
    fast, report = outcome(folder, source, fast=True, **options)
    plain, _ = outcome(folder, source, fast=False, **options)
    assert fast == plain
    assert bool(plain["kernels"]) or not any(re.match("kernels.(?!variable-)", name) for name in names)
    falls_back = any(CONSTRUCTS[name].get("falls_back") for name in names)
    assert report.pruned != falls_back, report.why_plain
    return plain["printed"]


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_each_way_in_which_a_declaration_matters(name, tmp_path):
    source = "a.cpp" if name in FOR_THE_HOST else "a.cu"
    printed = compare(compose(tmp_path, source, [name]), source, [name])
    assert any(line.startswith(name) for line in printed)


@pytest.mark.parametrize("source", ["a.cpp", "a.cu"])
def test_an_object_is_destroyed_although_no_warning_could_tell(source, tmp_path):
    names = ["completeness.delete"]
    assert "note 13" in compare(compose(tmp_path, source, names), source, names, flags=["-w"])


def test_the_docs_give_a_rule_for_each_way():
    page = (REPOSITORY / "docs/fast-compile.md").read_text()
    assert set(re.findall(r"`([\w-]+)` \|$", page, re.MULTILINE)) == {one.split(".")[0] for one in CONSTRUCTS}


@pytest.mark.differential
def test_programs_that_are_composed_at_random(tmp_path):
    for seed in seeds(4):
        compare_at_random(seed, tmp_path / str(seed))


def compare_at_random(seed, folder):
    chance, source = random.Random(seed), ("a.cpp", "a.cu")[seed % 2]
    choices = FOR_THE_HOST if source == "a.cpp" else list(CONSTRUCTS)
    names = chance.choices(choices, k=chance.randint(2, 12))

    def wrap(text):
        # Not in a line of its own where that would end a directive or a raw string.
        spread = re.sub(r"(?<=[;{}]) ", lambda _: chance.choice([" ", "\n", "\n" * 9, " /* } */ "]), text)
        text = text if re.search('#|R"', text) else spread
        return chance.choice(["{}", 'extern "C++" {{\n{}\n}}', ";\n{}\n;"]).format(text)

    unused = [name for name in chance.choices(choices, k=6) if "reached" not in name]
    compose(folder, source, names, unused=unused, header_of=lambda _: chance.randrange(3), wrap=wrap)
    flags = [chance.choice(["-O0", "-O1", "-O2", "-O3"]), *chance.sample(FLAGS, chance.randrange(3))]
    archs = chance.choice([("9.0",), ("8.0", "9.0+PTX"), ("7.5", "9.0")])
    compare(folder, source, names, flags=flags, archs=archs)
    shutil.rmtree(folder)
