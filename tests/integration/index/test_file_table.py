"""The table of every file, in a real Chromium."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from support import artifacts as tiny
from support.pages import PHONE, overflows, paste
from support.servers import served
from support.users import User
from torchkiln.index import landing, tree
from torchkiln.model.archs import ARM_GPUS, GPUS
from torchkiln.model.records import Substitution
from torchkiln.model.variant import Variant


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    dist, sibling = folder / "dist", (Substitution("torch", "1.12.1+cu116", "1.12.1+cu102"),)
    files = {
        "cu102": tiny.wheel(folder, "cu102", "1.12.1", archs=("7.0",)),
        "cu116": tiny.wheel(folder, "cu116", "1.12.1", substitutions=sibling),
        "cpu": tiny.wheel(folder, "cpu", "2.10.0"),
        "conda": tiny.conda_package(folder, "cu116"),
        "imported": tiny.wheel(folder, "cu121", "2.1.2", name="tiny-ops", version="2.10.1", python="3.8"),
        "maxwell": tiny.wheel(folder, "cu118", "2.0.1", python="3.11", archs=("5.0",)),
        "failed": tiny.wheel(folder, "cu128", "2.10.0", python="3.12", archs=("9.0", "12.0")),
    }
    tiny.add_tested(dist, *list(files.values())[:4])
    tiny.add(dist, files["maxwell"])
    tiny.add(dist, files["imported"], results=[tiny.result(files["imported"], "import")])
    tiny.add(dist, files["failed"], results=[tiny.result(files["failed"], outcome="failed")])
    with served(folder) as url:
        yield SimpleNamespace(dist=dist, root=f"{url}/dist", url=f"{url}/dist/artifacts.html", files=files)


def listed(page):
    return page.locator("tbody tr:visible td:first-child").all_inner_texts()


FILTERS = {
    "cu102": "cu102",
    "11.6": "cu116 conda",
    "CUDA 11.6": "cu116 conda",
    "+CU116": "cu116 conda",
    "cu12": "imported failed",
    "12.1": "imported",
    "cpu": "cpu",
    "3.12": "cpu failed",
    "cp312": "cpu failed",
    "python 3.8": "cu102 cu116 imported",
    "3.1": "",
    "2.1": "imported",
    "2.10": "cpu failed",
    "torch 1.12": "cu102 cu116",
    "torch==2.10.0 cuda": "failed",
    "'1.12.1+cu116'": "cu116",
    "2.10.1": "imported",
    "tested": "cu102 cu116 cpu conda",
    "untested": "imported maxwell",
    "not tested": "imported maxwell",
    "failed": "failed",
    "H100": "conda imported failed",
    "NVIDIA H100": "conda imported failed",
    "NVIDIA H100 80GB HBM3, tested": "conda",
    "A40": "cu116 conda imported",
    "RTX A6000": "cu116 conda imported",
    "Tesla T4": "cu102 cu116 conda imported",
    "Tesla V100-SXM2-32GB 1.12": "cu102 cu116",
    "NVIDIA GeForce RTX 4070 Ti SUPER": "cu116 conda imported",
    "GTX 750": "maxwell",
    "gtx750ti": "maxwell",
    "a10": "cu116 conda imported",
    "A100": "",
    "RTX 5090 3.12": "failed",
    "NVIDIA GeForce RTX 2080 with Max-Q Design": "cu102 cu116 conda imported",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition 3.12": "failed",
    "NVIDIA GH200 144G HBM3e": "conda imported failed",
    "NVIDIA H100 80GB HBM3 MIG 1g.10gb": "conda imported failed",
    "4090": "cu116 conda imported",
    "RTX-3090 Ti": "cu116 conda imported",
    "12.0 3.12": "failed",
    "sm_90a": "conda imported failed",
    "sm_70 1.12": "cu102 cu116",
    "tiny_ops": "imported",
    "tiny 3.8": "cu102 cu116",
    "cu999": "",
    "(": "",
}


def test_the_filter_finds_what_was_meant_or_says_no_match(site, visit):
    page, keys = visit(site.url), {file.name: key for key, file in site.files.items()}
    assert sorted(listed(page)) == sorted(keys)
    found = {}
    for text in FILTERS:
        page.fill("#filter", text)
        found[text] = {keys[name] for name in listed(page)}
        assert page.inner_text("#matches").startswith("No match") == (not found[text])
    assert found == {text: set(meant.split()) for text, meant in FILTERS.items()}


def test_a_row_is_in_plain_words_and_the_filter_is_in_the_link(site, visit):
    page = visit(site.url)
    page.fill("#filter", "11.6 1.12 3.7")
    page.reload()
    assert page.inner_text("#matches") == "1 of 7 files: CUDA 11.6, torch 1.12, Python 3.7"
    cells = page.locator("tbody tr:visible td").all_inner_texts()
    assert cells[1:4] + cells[6:] == [
        "1.12",
        "CUDA 11.6",
        "3.7 to 3.10",
        "its kernels' tests passed on Test GPU",
        "compiled against torch 1.12.1+cu102 in place of 1.12.1+cu116",
    ]
    assert "compiled for arch 7.0 7.5 8.6+PTX" in cells[5]


def test_a_gpu_is_known_by_its_arch_or_is_called_unknown(site, visit):
    page = visit(site.url)
    named = {name: arch for arch, names in (GPUS | ARM_GPUS).items() for name in names.split(", ")}
    for name, arch in {**named, "Quadro RTX 5000": "7.5", "RTX 5000 Ada Generation": "8.9"}.items():
        page.fill("#filter", name)
        assert page.inner_text("#matches").endswith(f"{name.upper()} (arch {arch})")
    unknown = ["RTX 5000", "RTX 9090", "Titan X", "NVIDIA Rubin", "A77 cu116", "MI300X"]
    for name in (*unknown, "Apple M4", "Ampere", "AMD Radeon RX 7900 XTX", "GRID A100D-40C"):
        page.fill("#filter", name)
        assert page.inner_text("#matches").startswith("Unknown GPU"), name


@pytest.mark.parametrize("scripts", [True, False])
def test_each_file_downloads_and_a_phone_shows_it_whole(site, visit, scripts):
    page = visit(site.url, java_script_enabled=scripts, viewport=PHONE)
    assert overflows(page) == []
    for file in (site.files["cu116"], site.files["conda"]):
        with page.expect_download() as started:
            page.locator("td", has_text=file.name).locator("a, button").press("Enter")
        assert started.value.suggested_filename == file.name
        assert started.value.path().read_bytes() == file.read_bytes()


def test_a_file_that_another_host_keeps_is_linked_there(site, visit, tmp_path):
    artifact = tree.artifacts(site.dist)[0]
    elsewhere = replace(artifact, url=f"{site.root}/{artifact.link()}")
    (tmp_path / "artifacts.html").write_bytes(landing.render([elsewhere])["artifacts.html"])
    assert visit((tmp_path / "artifacts.html").as_uri()).get_attribute("tbody a", "href") == elsewhere.url


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_installers_find_nothing_on_the_pages_that_mix_variants(site, tmp_path, installer):
    user = User(tmp_path, f"{site.root}/none")
    mixed = [site.url, f"{site.root}/", f"{site.root}/index.html", site.dist / "artifacts.html", site.dist]
    options = ["tiny", "--no-index", "--no-deps", *(word for page in mixed for word in ("-f", page))]
    done = user.install(installer, *options)
    assert "versions: none" in done.stderr or "tiny was not found" in done.stderr
    user.install(installer, *options, "-f", f"{site.root}/whl/cpu/")
    assert user.has() == "cpu.torch2.10"


@pytest.mark.slow
def test_thousands_of_files_stay_usable(site, visit, tmp_path):
    many = [
        replace(one, name=f"p{number}", path=one.path.replace("tiny", f"p{number}"))
        for one in tree.artifacts(site.dist)
        if one.format == "wheel" and one.variant != Variant.parse("cu118")
        for number in range(1000)
    ]
    for name, content in landing.render(many).items():
        (tmp_path / name).write_bytes(content)
    page = visit((tmp_path / "index.html").as_uri())
    page.select_option("[name=package]", "p777")
    assert '"p777==0.1.0+cpu.torch2.10"' in paste(page, "2.10.0+cpu")[0]
    page.click("footer a")
    page.wait_for_selector("#matches:text-is('5000 files')")
    assert len(listed(page)) == 200
    page.fill("#filter", "cu102 p9")
    assert len(listed(page)) == 1
    page.fill("#filter", "cu102")
    page.get_by_text("Show the other 800").click()
    assert page.locator("tr.shown").count() == 1000


def test_both_pages_name_the_driver_that_unpacks_zstd(tmp_path):
    tiny.add(tmp_path / "dist", tiny.wheel(tmp_path, "cu128", "2.10.0", archs=("8.0",), driver_cuda="12.4"))
    for page in landing.render(tree.artifacts(tmp_path / "dist")).values():
        assert b"driver 550.54 or later" in page and b"525.60" not in page
