import runpy

from support.command import REPOSITORY


def test_the_reference_is_what_the_source_gives():
    pages = runpy.run_path(str(REPOSITORY / "docs/reference/generate.py"))["pages"]()
    stale = [file.name for file, text in pages.items() if file.read_text(encoding="utf-8") != text]
    assert pages and not stale, "run `nox -s docs`"
