"""Other projects' files and URLs: where adopted wheels lie, and which pages list them."""

import shutil

import pytest

from support import artifacts as tiny
from support.files import contents
from torchkiln.index import tree
from torchkiln.model import placement
from torchkiln.store import atomic

PYG = "whl/torch-{torch_full}+{variant}.html"


@pytest.fixture
def add(kiln, tmp_path):
    def run(version, *flags, headers=()):
        folder = tmp_path / f"from{len(list(tmp_path.glob('from*')))}"
        file = tiny.write_wheel(folder, "other", version, {"other.py": f"FROM = {flags!r}"}, headers)
        return kiln("index", "--dist", tmp_path / "dist", "--add", file, *flags)

    return run


def listed(dist, text):
    """The pages, other than projects' own, that link to a wheel with that text in its name."""
    pages = (page for page in dist.rglob("*.html") if page.parent.name not in ("other", "tiny", "dist"))
    found = (page for page in pages if any(text in name for name in tiny.links(page)))
    return sorted(page.relative_to(dist).as_posix().removesuffix("/index.html") for page in found)


def with_pages(folder, *templates, **options):
    return tiny.wheel(folder, recipe={"publish": {"extra-pages": list(templates)}}, **options)


@pytest.mark.parametrize(
    ("version", "flags", "folder", "pages"),
    [
        ("1+pt28cu128", "", "cu128", "cu128 torch2.8/cu128"),
        ("1+pt28cu128", "--variant cu128 --torch 2.8", "cu128", "cu128 torch2.8/cu128"),
        ("1", "--variant cu121 --torch 2.1.0", "torch2.1/cu121", "torch2.1/cu121"),
        ("1", "--variant CUDA10.1 --torch torch1.5", "torch1.5/cu101", "torch1.5/cu101"),
        ("1+cu118", "--torch 2.0", "torch2.0/cu118", "torch2.0/cu118"),
        ("1+torch210cpu", "--torch 2.1", "torch2.1/cpu", "torch2.1/cpu"),
        ("1+cu12torch2.8cxx11abiTRUE", "--variant cu128", "torch2.8/cu128", "cu128 torch2.8/cu128"),
        ("1+cu12torch2.4cxx11abiFALSE", "", "cu12", "cu121 cu124 torch2.4/cu121 torch2.4/cu124"),
        ("1+cu12torch2.6cxx11abiTRUE", "", "cu12", "cu126 torch2.6-cxx11abitrue/cu124 torch2.6/cu126"),
    ],
)
def test_where_a_wheel_lies_and_is_listed(add, kiln, tmp_path, version, flags, folder, pages):
    dist = tmp_path / "dist"
    assert add(version, *flags.split()).status == 0
    [original] = tmp_path.glob("from0/*")
    assert (dist / "whl" / folder / original.name).read_bytes() == original.read_bytes()
    assert listed(dist, "other") == [f"whl/{page}" for page in pages.split()]
    # A copy has new times, so that every file is described again.
    copy = shutil.copytree(dist, tmp_path / "copy")
    next(copy.rglob("*.whl")).touch()
    assert (
        kiln("index", "--dist", copy).status
        == kiln("index", "--dist", tmp_path / "new", "--add", dist).status
        == 0
    )
    assert contents(copy) == contents(tmp_path / "new") == contents(dist)


@pytest.mark.parametrize(
    ("version", "flags", "message"),
    [
        ("1", "", "--variant cu121 --torch 2.1"),
        ("1", "--variant cpu", "which torch release it is for"),
        ("1+pt28cu128", "--variant cu126", "says that it is for cu128"),
        ("1+pt28cu128", "--torch 2.9", "says that it is for torch 2.8"),
        ("1+cu12torch2.8", "--variant cu118", "says that it is for cu12,"),
        ("1", "--variant ../x --torch 2.1", "unknown variant"),
        ("1", "--variant cu1 --torch 2.1", "unknown variant"),
        ("1", "--variant cpu --torch latest", "unknown torch"),
    ],
)
def test_a_statement_that_is_lacking_or_wrong_is_refused(add, tmp_path, version, flags, message):
    done = add(version, *flags.split())
    assert (done.status, message in done.err, (tmp_path / "dist").exists()) == (2, True, False)


def test_a_statement_cannot_contradict_a_pin_or_a_record(add, kiln, tmp_path):
    pinned = add("1", "--variant", "cpu", "--torch", "2.2", headers=["Requires-Dist: torch==2.1.0"])
    assert "is for torch 2.1, not" in pinned.err
    assert (
        kiln("index", "--dist", tmp_path / "dist", "--add", tiny.wheel(tmp_path), "--variant", "cpu").status
        == 2
    )


def test_a_build_record_decides_whatever_the_label_spells(kiln, tmp_path):
    record = tiny.build_record("tiny", "1", tiny.spec_of("tiny", "2.11.0", "cu130", "3.11"), cxx11_abi=True)
    files = [
        tiny.write_wheel(tmp_path, "tiny", f"1+{label}", {"tiny.py": ""}, record=record)
        for label in ("cu13.2.11", "gpu211", "cu13torch2.11cxx11abitrue")
    ]
    assert kiln("index", "--dist", tmp_path / "dist", "--add", *files).status == 0
    for folder in ("cu130", "torch2.11/cu130"):
        assert len(tiny.links(tmp_path / f"dist/whl/{folder}/index.html")) == 3


def test_a_wheel_that_was_only_renamed_is_refused_with_its_true_name(kiln, tmp_path):
    file = tiny.write_wheel(tmp_path, "flash-attn", "2.8.3", {"flash_attn.py": ""})
    renamed = file.rename(tmp_path / file.name.replace("2.8.3", "2.8.3+cu12torch2.8cxx11abiTRUE"))
    done = kiln(
        "index", "--dist", tmp_path / "dist", "--add", renamed, "--variant", "cu128", "--torch", "2.8"
    )
    assert done.status == 2 and "pip refuses" in done.err and f"name it {file.name} again" in done.err


def test_builds_with_one_name_are_published_and_yanked_apart(add, kiln, tmp_path):
    site = tmp_path / "site"
    for torch in ("2.1", "2.2"):
        assert add("1", "--variant", "cpu", "--torch", torch).status == 0
    assert kiln("publish", site, "--dist", tmp_path / "dist", "--allow-untested").status == 0
    name = "other-1-py3-none-any.whl"
    unclear = kiln("yank", site, name)
    assert unclear.status == 2 and f"whl/torch2.2/cpu/{name}" in unclear.err
    assert kiln("yank", site, f"whl/torch2.2/cpu/{name}").status == 0
    assert listed(site, "other") == ["whl/torch2.1/cpu"]


def test_an_unlabelled_conda_package_is_adopted_even_after_a_kill(kiln, tmp_path, monkeypatch):
    file = tiny.write_conda_package(
        tmp_path / "other-1-py39_0.tar.bz2",
        {"info/index.json": '{"name": "other", "version": "1", "build": "py39_0"}'},
    )
    words = ("index", "--dist", tmp_path / "dist", "--add", file, "--variant", "cu116", "--torch", "1.11")

    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "write", killed)
        assert kiln(*words).status == 130
    assert kiln(*words).status == 0
    assert kiln("index", "--dist", tmp_path / "new", "--add", tmp_path / "dist").status == 0
    assert [one.label.local for one in tree.artifacts(tmp_path / "new")] == ["cu116.torch1.11"]


def test_extra_pages_list_every_wheel_of_the_package_that_fits(add, tmp_path):
    dist = tmp_path / "dist"
    add("1+pt21cu121")
    add("2+pt21cu121", headers=["Requires-Dist: torch==2.1.1"])
    add("3", "--variant", "cu118", "--torch", "2.0")
    tiny.add(dist, tiny.wheel(tmp_path, "cpu", "2.11.0"))
    tiny.add(
        dist,
        with_pages(tmp_path, PYG, "old/{variant}/index.html", variant="cpu", torch="2.11.0", name="other"),
    )

    def extra(text):
        return [page for page in listed(dist, text) if page.startswith(("old", "whl/torch-"))]

    assert extra("other-0.1") == ["old/cpu", "whl/torch-2.11.0+cpu.html"]
    assert extra("other-1") == ["old/cu121", *(f"whl/torch-2.1.{patch}+cu121.html" for patch in range(3))]
    assert extra("other-2") == ["old/cu121", "whl/torch-2.1.1+cu121.html"]
    assert extra("other-3") == ["whl/torch-2.0.0+cu118.html", "whl/torch-2.0.1+cu118.html"]
    assert extra("tiny") == []

    tiny.add(dist, tiny.wheel(tmp_path, "cpu", "2.11.0", name="other"))
    assert extra("other") == []


def test_an_extra_page_never_mixes_variants_or_replaces_a_usual_one(kiln, tmp_path):
    templates = ("by/{cuda_major}.html", "whl/{variant}/index.html", "../{variant}.html")
    for variant in ("cu128", "cu126"):
        tiny.add_tested(tmp_path / variant, with_pages(tmp_path, *templates, variant=variant, torch="2.9.1"))
        done = kiln("publish", tmp_path / "site", "--dist", tmp_path / variant)
        (uploaded,) = tmp_path.glob(f"site/whl/{variant}/*.uploaded")
        uploaded.write_text(
            '{"schema": 1, "time": "2026-01-01T00:00:00Z"}' if variant == "cu128" else uploaded.read_text()
        )
        (tmp_path / "site/torchkiln-index.json").unlink()
    assert "by/cu12.html leaves out cu126" in done.err
    assert listed(tmp_path / "site", "cu128") == ["by/cu12.html", "whl/cu128", "whl/torch2.9/cu128"]
    assert listed(tmp_path / "site", "cu126") == ["whl/cu126", "whl/torch2.9/cu126"]
    assert 'href="tiny/"' in (tmp_path / "site/whl/cu126/index.html").read_text()
    assert not list(tmp_path.glob("*.html"))


@pytest.mark.parametrize(
    "template",
    [
        "../{variant}.html",
        "/{variant}.html",
        "a//{variant}.html",
        ".git/{variant}.html",
        "a\\{variant}.html",
        "index.html/{variant}.html",
        "conda/{variant}.html",
        "{variant}/",
        "{variant} x.html",
        "{python}/{variant}.html",
        "torch{torch}.html",
    ],
)
def test_a_template_that_cannot_name_a_page_is_explained(template):
    assert placement.template_problem(template) and not placement.template_problem(PYG)
