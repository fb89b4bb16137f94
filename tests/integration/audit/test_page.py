"""The page that `inspect --html` draws, in a real Chromium."""

import pytest

from support.binaries import wheel
from support.pages import PHONE, overflows
from torchkiln import report


@pytest.fixture
def drawn(kiln, binaries, tmp_path):
    library = binaries.extension(binaries.kernels("80 90a ptx90"))
    path = wheel(tmp_path, {f"ext/{'long_' * 30}/_C.so": library, "ext/a.py": b"a"})
    kiln("inspect", path, "--compare", binaries.extension(), "--html", tmp_path / "sizes.html")
    return (tmp_path / "sizes.html").as_uri(), kiln("inspect", path, "--json").json


def test_a_phone_shows_every_column_and_each_part_has_its_share(visit, drawn):
    url, found = drawn
    page = visit(url, viewport=PHONE)
    page.click("summary")
    assert overflows(page) == []
    assert page.locator("td, th").evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")
    rows = page.locator("h2:text('Where the bytes are') ~ table").first.locator("tr")
    shares = {
        row.locator("td").first.inner_text(): row.locator("td").nth(2).inner_text() for row in rows.all()
    }
    assert shares["device code sm_80"] == f"{found['parts']['device code sm_80'] / found['size']:.0%}"
    assert shares["Python files"] == "<1%" and shares.keys() == found["parts"].keys()


def test_the_device_code_of_all_archs_is_added_up(visit, kiln, drawn, tmp_path):
    url, found = drawn
    codes = found["binaries"][0]["device_code"]
    total = sum(code["bytes"] for code in codes)
    said = f"Device code in all: {report.size(total)}, or {total / found['size']:.0%}."
    assert len(codes) == 3 and said in visit(url).inner_text("body")
    assert said in kiln("inspect", tmp_path / found["file"]).out
