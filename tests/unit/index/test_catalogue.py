"""A catalogue survives being written and read."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings, strategies as st

from support import artifacts as tiny
from support.files import write_files
from torchkiln.errors import BadInput
from torchkiln.index import catalogue
from torchkiln.index.catalogue import Catalogue
from torchkiln.model.artifact import Artifact
from torchkiln.model.torch import FormatName
from torchkiln.model.variant import CPU

ENTRY = Artifact("whl/cpu/a-1+cpu.torch2.9-py3-none-any.whl", "0", 1, FormatName.WHEEL, "a", "1", CPU, "2.9")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.text(), st.lists(st.text(), max_size=2), st.sampled_from([None, True, False]), st.integers(0))
def test_a_catalogue_reads_back_as_written(summary, failures, abi, number):
    entry = replace(ENTRY, summary=summary, failures=tuple(failures), cxx11_abi=abi, build_number=number)
    assert catalogue.load(Catalogue([entry, ENTRY]).dump(), "here").artifacts == [entry, ENTRY]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.sampled_from(sorted(vars(ENTRY))), JSON)
def test_a_row_with_a_damaged_field_is_read_or_skipped_and_never_lost(field, value):
    document = json.loads(Catalogue([ENTRY]).dump())
    document["artifacts"][0][field] = value
    loaded = catalogue.load(json.dumps(document).encode(), "here")
    assert len(loaded.artifacts) + len(loaded.other_rows) == 1
    assert catalogue.load(loaded.dump(), "here") == loaded


def test_what_a_newer_version_wrote_is_skipped_and_kept(kiln, tmp_path):
    site, old, odd = tmp_path / "site", tiny.wheel(tmp_path, "cpu"), tiny.wheel(tmp_path, "cu117")
    tiny.add_tested(site, old, odd)
    document = json.loads((site / "torchkiln-index.json").read_text())
    document["artifacts"][0]["signature"] = "abc"
    document["artifacts"][1]["format"] = "wheel2"
    (site / f"whl/cu117/{odd.name}.json").write_text('{"schema": 2}')
    strange = [document["artifacts"][1], {"path": "whl/rocm6.2/a.whl", "variant": "rocm6.2"}, 3]
    document |= {"artifacts": [document["artifacts"][0], *strange], "elsewhere": [{"a": 1}]}
    write_files(site, {"torchkiln-index.json": json.dumps(document), "whl/rocm6.2/index.html": "theirs"})
    assert [one.file for one in catalogue.read_published(str(site))] == [old.name]

    tiny.add_tested(tmp_path / "dist", tiny.wheel(tmp_path, "cu116"))
    tiny.add(tmp_path / "dist", old, results=[tiny.result(old, "import")])
    for words in (
        ["publish", site, "--dist", tmp_path / "dist"],
        ["yank", site, old.name],
        ["index", "--dist", site],
        ["publish", tmp_path / "copy", "--dist", site],
    ):
        assert kiln(*words).status == 0
        written = json.loads((site / "torchkiln-index.json").read_text())
        assert (written["elsewhere"], written["artifacts"][0]["signature"]) == ([{"a": 1}], "abc")
        assert written["artifacts"][2:] == strange
        assert (site / "whl/rocm6.2/index.html").read_text() == "theirs"


@pytest.mark.parametrize(
    "fields",
    [
        {"path": "whl/cpu/../../a.whl"},
        {"name": "../a"},
        {"archs": "all"},
        {"uploaded": "yesterday"},
        {"url": "javascript:alert(1)"},
        {"url": 'https://host/"><script>'},
        {"requires_python": "new"},
        {"path": "whl/cpu/a.whl"},
        {"format": FormatName.CONDA},
    ],
)
def test_an_entry_cannot_lead_out_of_its_tree_or_hold_nonsense(fields):
    with pytest.raises(BadInput, match="damaged"):
        replace(ENTRY, **fields)


@pytest.mark.parametrize(
    ("folder", "way"),
    [
        ("", "whl/cpu/"),
        ("whl/cpu", ""),
        ("whl/cpu/a", "../"),
        ("whl/cp", "../cpu/"),
        ("a/b", "../../whl/cpu/"),
    ],
)
def test_a_link_leads_from_any_page_to_the_file(folder, way):
    assert ENTRY.link(folder) == f"{way}a-1%2Bcpu.torch2.9-py3-none-any.whl"
