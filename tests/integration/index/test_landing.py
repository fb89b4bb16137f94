"""The landing page, in a real Chromium."""

import functools
import random
import re
import unicodedata
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support import artifacts as tiny, binaries as compiled
from support.pages import PHONE, PLAIN_HOST, chosen, overflows, paste, pick
from support.servers import QuietHandler, running, served
from support.users import User
from torchkiln.index import landing, tree
from torchkiln.model import placement
from torchkiln.model.records import Substitution
from torchkiln.model.variant import Variant

MARKUP = '<img src=x onerror="document.title=1"></script></noscript><b>bold</b> & {{ 7 * 7 }}'
CLIPBOARD = ["clipboard-read", "clipboard-write"]
PIP_BUILD = "pip install --no-build-isolation --no-deps --no-cache-dir --force-reinstall"
FROM_SOURCE = ["torchkiln install .", f"{PIP_BUILD} ."]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    dist = folder / "a (b) $c/dist"
    labels = [("cpu", "2.9.1"), ("cu126", "2.9.1"), ("cu128", "2.11.0"), ("cu130", "2.11.0")]
    wheels = [tiny.wheel(folder, *label) for label in [*labels, ("cu116", "1.13.1"), ("cu113", "1.12.1")]]
    others = [tiny.wheel(folder, "cu126", "2.9.1", version=version) for version in ("0.0.9", "0.2.0rc1")]
    packages = [tiny.conda_package(folder, "cu116", python=python) for python in ("3.8", "3.9")]
    packages += [
        tiny.conda_package(folder, "cpu", "1.12.1"),
        tiny.conda_package(folder, "cu126", "2.5.1", python="3.11"),
    ]
    tiny.add_tested(dist, *wheels, *others, *packages)
    tree.add_results(dist, [tiny.speed(wheels[1], 1), tiny.speed(wheels[2], 3, device=MARKUP)])
    substituted = (
        Substitution("nvcc", "11.6", "11.8"),
        Substitution("torch", "1.13.1+cu116", "1.13.1+cu117"),
        Substitution("gcc", "9", MARKUP),
    )
    imported = tiny.wheel(folder, name="zed", version="1.0b1", summary=MARKUP, substitutions=substituted)
    tiny.add(dist, imported, results=[tiny.result(imported, "import")])
    with served(folder) as url:
        yield SimpleNamespace(dist=dist, url=f"{url}/a (b) $c/dist/", root=f"{url}/a%20%28b%29%20%24c/dist")


@pytest.fixture
def show(visit, tmp_path):
    """Opens the landing page of artifacts that no tree holds."""

    def show(*artifacts, **options):
        for name, content in landing.render(artifacts).items():
            (tmp_path / name).write_bytes(content)
        return visit((tmp_path / "index.html").as_uri(), **options)

    return show


def artifact_of(site, version):
    return next(one for one in tree.artifacts(site.dist) if one.version == version)


def copy(page):
    page.locator("#answer button").first.click()
    page.get_by_text("Copied").wait_for()
    return page.evaluate("navigator.clipboard.readText()")


def fact(page, title):
    return page.locator("dt", has_text=title).locator("+ dd").inner_text()


def test_the_picked_command_is_copied_and_installs(site, visit, tmp_path):
    page = visit(site.url, permissions=CLIPBOARD)
    printed = tiny.install_lines(artifact_of(site, "0.1.0+cu126.torch2.9"), site.root)
    install, _, get_torch = pick(page, "2.9", "CUDA 12.6")
    assert [get_torch, install] == printed[3::2]
    pick(page, "uv")
    copied = copy(page)
    assert copied == f"uv {printed[-1]}"
    user = User(tmp_path, f"{site.root}/none", "2.9.1+cu126")
    user.type("uv", copied.removeprefix("uv "))
    assert user.has() == "cu126.torch2.9"


def test_conda_gets_the_lines_that_a_build_prints(site, visit):
    [package] = [one for one in tree.artifacts(site.dist) if "py38" in one.file]
    page = visit(site.url)
    *optional, install = tiny.install_lines(package, site.root)[1::2]
    assert pick(page, "conda", "1.11", "CUDA 11.6", "3.8") == [install, *optional]
    assert pick(page, "1.12", "CPU") == FROM_SOURCE
    assert "built for Python 3.9, but not 3.8" in page.inner_text("#answer")


@pytest.mark.parametrize("place", ["disk", "server"])
def test_after_back_the_picker_and_the_copied_command_agree(site, visit, place):
    page = visit((site.dist / "index.html").as_uri() if place == "disk" else site.url, permissions=CLIPBOARD)
    paste(page, "2.11.0+cu130")
    pick(page, "1.12", "CUDA 11.3")
    page.click("footer a")
    page.go_back()
    assert chosen(page) == {"package": "tiny", "torch": "1.12", "variant": "cu113", "with": "pip"}
    assert '"tiny==0.1.0+cu113.torch1.12"' in copy(page) and page.input_value("#pasted") == ""


def test_no_command_shows_before_a_choice_even_of_a_single_build(site, visit, show):
    for page in (visit(site.url), show(artifact_of(site, "0.1.0+cu130.torch2.11"))):
        assert pick(page) == [] and not {"torch", "variant"} & set(chosen(page))
        assert pick(page, "2.11") == []
        assert "cu130.torch2.11" in pick(page, "CUDA 13.0")[0]
        assert pick(page, "Not listed") == FROM_SOURCE


def test_a_variant_that_this_torch_lacks_stays_chosen_and_the_page_says_why(site, visit):
    page = visit(site.url)
    pick(page, "2.9")
    lacking = page.locator(".variant .lacking").all_inner_texts()
    assert lacking == ["CUDA 11.3", "CUDA 11.6", "CUDA 12.8", "CUDA 13.0"]
    assert pick(page, "CUDA 12.8") == FROM_SOURCE
    assert (chosen(page)["torch"], chosen(page)["variant"]) == ("2.9", "cu128")
    assert page.locator("#answer").locator("h2, p").all_inner_texts()[:4] == [
        "tiny is not built for torch 2.9, CUDA 12.8",
        "For this torch, there are builds for CPU, CUDA 12.6.",
        "The CUDA 12.6 build also runs beside your torch. "
        "Get it with torchkiln install, which keeps your torchvision.",
        "For CUDA 12.8, there are builds for torch 2.11. Installing one would replace your torch.",
    ]
    pick(page, "CUDA 12.6", "zed")
    assert chosen(page) == {"package": "zed", "torch": "2.9", "variant": "cu126", "with": "pip"}


def test_the_link_holds_the_choice(site, visit):
    page = visit(site.url)
    paste(page, "torch 2.9.0+cu126")
    shown = pick(page, "requirements.txt")
    assert "torch==2.9.0+cu126\n" in shown[0]
    assert pick(visit(page.url)) == shown
    page.reload()
    assert pick(page) == shown
    page.goto(f"{site.url}#package=zed&torch=1.13&variant=cu116")
    page.get_by_text("zed 1.0b1 for torch 1.13").wait_for()


def test_a_crafted_link_puts_nothing_into_a_command(site, visit):
    page = visit(f"{site.url}#torch=2.5;id&variant=cu124%0Aid&with=constructor&package=x&python=$(id)&a")
    assert pick(page) == [] and chosen(page) == {"package": "tiny", "with": "pip"}


WHEEL, CONDA = "tiny==0.1.0+cu130.torch2.11", "tiny=0.1.0=cu126_torch2.5_py311_0"
NO_VARIANT, NOT_UNDERSTOOD = "Choose your torch's variant", "does not understand"
PASTED = {
    "2.11.0+cu130": WHEEL,
    "  '2.11.0+CU130'\r\n": WHEEL,
    '"2.11.0 + cu130"': WHEEL,
    "\ufeff\u201c\uff12.11.0+cu130\u201d": WHEEL,
    "torch==2.11.0+cu128": "+cu128.torch2.11",
    "2.11+cu12.8": "+cu128.torch2.11",
    "2.9.1+cu126.with.pypi.cudnn": "+cu126.torch2.9",
    "torch 2.9 cpu": "+cpu.torch2.9",
    "1.12 cu113": "+cu113.torch1.12",
    "torch 1.12, CUDA 11.3": "+cu113.torch1.12",
    "PyTorch 1.13.1 cuda11.6": "+cu116.torch1.13",
    "2.5.1.post303 CUDA 12.6": CONDA,
    "torch 2.11 cpu": "not built for torch 2.11, CPU\n",
    "2.11.0": NO_VARIANT,
    "1.12.1": NO_VARIANT,
    "torch                     2.11.0": NO_VARIANT,
    "2.5.1.post303": NO_VARIANT,
    "2.5.1+cu124": "not built for torch 2.5.1, CUDA 12.4",
    "2.1.1+cu130": "not built for torch 2.1.1, CUDA 13.0",
    "3.1.0+cu150": "not built for torch 3.1.0, CUDA 15.0",
    "2.11.0a0+abc123.nv26.2": "not built for torch 2.11.0a0+abc123.nv26.2",
    "2.11.0a0+git1234abc": "not built for torch 2.11.0a0+git1234abc",
    "2.11.0.dev20260105+cu130": "not built for torch 2.11.0.dev20260105, CUDA 13.0",
    "2.11.0rc1": "not built for torch 2.11.0rc1",
    "2.9.1+rocm6.4": "not built for torch 2.9.1, ROCm 6.4",
    "2.9.1+rocm7.1.1.git351ff442": "not built for torch 2.9.1, ROCm 7.1",
    "2.9.1+rocm": "not built for torch 2.9.1+rocm",
    "2.9.1+xpu": "not built for torch 2.9.1, XPU",
    "2.9.1+cpu.cxx11.abi": "not built for torch 2.9.1+cpu.cxx11.abi",
    "2.11.0+cu130.mine": "not built for torch 2.11.0+cu130.mine",
    **dict.fromkeys(
        [
            '(py3.9) me@node-1.12:~$ python -c "import torch; print(torch.__version__)"\n2.11.0+cu130',
            "A module that was compiled using NumPy 1.x cannot be run in\nNumPy 2.1.2\n1.13.1+cu116",
            "| NVIDIA-SMI 570.86.15   Driver Version: 570.86.15   CUDA Version: 12.8 |",
            "pytorch 1.12.1 py3.10_cuda11.3_cudnn8.3.2_0 pytorch",
            "torch 2.11.0+cu130\ntorchvision 0.26.0+cu128",
            "2.11.0+cu130 2.9.1+cpu",
            "torchaudio 2.11.0+cu130",
            "2.11 cuda 13",
            "2.11 gpu",
            "2.11 other",
            "12.8",
            "3.11.2",
            "ModuleNotFoundError: No module named 'torch'",
            MARKUP,
        ],
        NOT_UNDERSTOOD,
    ),
}


def test_a_pasted_version_gives_the_stated_build_or_no_command(site, visit):
    # One page for all, so that nothing may stay from the text before.
    page, wrong = visit(site.url), {}
    for text, expected in PASTED.items():
        commands = paste(page, text)
        said = page.inner_text("#reading") + page.inner_text("#answer")
        if expected in (NO_VARIANT, NOT_UNDERSTOOD):
            is_right = commands == []
        elif expected.startswith("not built"):
            is_right = commands == (FROM_SOURCE[1:] if re.search("ROCm|XPU", expected) else FROM_SOURCE)
        else:
            is_right = expected in "".join(commands[:1])
        if not (is_right and expected in said):
            wrong[text] = said
    assert wrong == {}


def test_no_mix_of_texts_gives_a_build_that_it_does_not_state(site, visit):
    rng = random.Random(0)
    words = ["torch", "2.11", "2.9.1", "1.12", "cu113", "cu126", "cu130", "cpu", "cuda", "12.6", "11.3"]
    noise = [*PASTED, *"+.;$`'\"=-", "$(id)", "9" * 400, "a" * 20000]
    texts = [
        rng.choice(["", " ", " ", "+", ", "]).join(rng.choices(words + noise * (n % 2), k=rng.randint(1, 4)))
        for n in range(1500)
    ]
    shown = visit(site.url).evaluate(
        """texts => texts.map(text => {
            history.replaceState = () => {};  // Chromium limits how often a page may call it
            pasted.value = text;
            pasted.dispatchEvent(new Event("input"));
            return document.querySelector("#answer pre")?.textContent ?? "";
        })""",
        texts,
    )
    builds = 0
    for text, command in zip(texts, shown, strict=True):
        if label := re.search(r"tiny=\S*?(cpu|cu\d+)[._]torch(\d+)\.(\d+)", command):
            stated = re.sub(r"\W|(?<=cu)da|(py)?torch", "", unicodedata.normalize("NFKC", text).lower())
            assert re.fullmatch(rf"{label[2]}{label[3]}\d*(post303)?{label[1]}(withpypicudnn)?", stated), text
            builds += 1
        else:
            assert command in ("", *FROM_SOURCE), text
    assert builds > 5


def test_a_version_with_no_variant_keeps_its_release_while_the_reader_chooses_the_rest(site, visit):
    page = visit(site.url)
    assert paste(page, "1.12.1") == [] and "also choose conda" in page.inner_text("#reading")
    assert "=cpu_torch1.12_py39_0" in pick(page, "conda", "CPU")[0]
    assert CONDA in paste(page, "2.5.1 cu126")[0]


def test_wheels_and_conda_packages_are_not_taken_for_each_other(site, visit, show):
    page = visit(site.url)
    paste(page, "2.9.1.post100 cpu")
    assert "There is a wheel, but" in page.inner_text("#answer")
    pick(page, "pip")
    assert "not for the one that you pasted" in page.inner_text("#answer")
    page = show(*(one for one in tree.artifacts(site.dist) if one.format == "conda"))
    assert paste(page, "1.12.1+cpu") == FROM_SOURCE
    assert "There is a conda package, but" in page.inner_text("#answer")


@pytest.mark.parametrize(
    ("pin", "text", "torch_command"),
    [
        (
            "2.11.0",
            "2.11.0+cu128",
            '"torch==2.11.0" -f https://download.pytorch.org/whl/cu128/torch/',
        ),
        ("2.11.0.dev20260105+cu128", "2.11.0.dev20260105+cu128", "/whl/nightly/cu128/triton/"),
        ("2.11.0a0+abc123.nv26.02", "2.11.0a0+abc123.nv26.02", None),
    ],
)
def test_a_build_for_one_exact_torch_is_offered_to_that_torch_alone(site, show, pin, text, torch_command):
    page = show(replace(artifact_of(site, "0.1.0+cu128.torch2.11"), requires=(f"torch=={pin}",)))
    assert paste(page, "2.11.1+cu128") == FROM_SOURCE
    paste(page, text)
    page.get_by_text("CUDA 12.8", exact=True).click()
    commands = page.locator("#answer pre").all_text_contents()
    assert "cu128.torch2.11" in commands[0]
    assert commands[2].endswith(torch_command) if torch_command else len(commands) == 2


def test_a_build_that_serves_several_torches_is_offered_for_each(site, show, monkeypatch):
    monkeypatch.setattr(placement, "served", lambda one: [one, replace(one, torch="2.12")])
    page = show(artifact_of(site, "0.1.0+cu130.torch2.11"))
    assert page.locator(".torch label").all_inner_texts() == ["2.11", "2.12", "Not listed"]
    pick(page, "requirements.txt")
    for version, pin in (("2.12.0+cu130", "torch===2.12.0"), ("2.40.1+cu130", "torch==2.40.1+cu130")):
        assert paste(page, version)[0].splitlines()[1:3] == [pin, WHEEL]
    assert paste(page, "2.10.0+cu130") == FROM_SOURCE


def test_a_torch_and_cuda_that_the_table_lacks_are_unknown_and_no_error(site, show):
    known = artifact_of(site, "0.1.0+cu130.torch2.11")
    page = show(replace(known, torch="2.40", variant=Variant.parse("cu150"), version="3.0", requires=()))
    assert '"tiny==3.0"' in paste(page, "2.40.0+cu150")[0]
    assert "with a driver for CUDA 15.0" in fact(page, "Runs on")


def test_adopted_wheels_are_offered_by_their_own_versions_to_the_torches_that_they_fit(visit, kiln, tmp_path):
    def foreign(name, version, tag="py3-none-any"):
        return tiny.write_wheel(tmp_path, name, version, {f"{name}.py": f"LABEL = {version!r}"}, tag=tag)

    twins = [foreign("attn", f"2.0+cu12torch2.5cxx11abi{abi}") for abi in ("FALSE", "TRUE")]
    windows = foreign("attn", "3.0+cu124torch2.5", "py3-none-win_amd64")
    add = ("index", "--dist", tmp_path / "dist", "--add")
    assert kiln(*add, *twins, windows).status == 0
    assert kiln(*add, foreign("cv", "2.2.0"), "--variant", "cu124", "--torch", "2.5").status == 0
    with served(tmp_path / "dist") as url:
        page, user = visit(f"{url}/#package=*"), User(tmp_path / "user", f"{url}/none", "2.5.1+cu124")
        user.type("pip", paste(page, "2.5.1+cu124")[0])
        assert (user.has("attn.LABEL"), user.has("cv.LABEL")) == ("2.0+cu12torch2.5cxx11abiFALSE", "2.2.0")
        assert page.inner_text("#answer").count("not run on a GPU: no test is recorded") == 2
        assert paste(page, "2.5.1+cu118") == FROM_SOURCE * 2
        page.goto(f"{url}/artifacts.html#filter=cu121")
        assert page.locator("tbody a").all_inner_texts() == [twin.name for twin in twins]


def test_one_command_installs_all_the_packages(site, visit, show, tmp_path):
    page = visit(site.url)
    user = User(tmp_path, f"{site.root}/none", "1.13.1+cu116")
    user.type("pip", pick(page, "All", "1.13", "CUDA 11.6")[0])
    assert user.has() == user.has("zed.LABEL") == "cu116.torch1.13" and user.kept_torch()
    pick(page, "2.9", "CPU")
    assert "No wheel for it: zed." in page.inner_text("#answer")
    pinned = replace(artifact_of(site, "1.0b1+cu116.torch1.13"), requires=("torch==1.13.1",))
    page = show(pinned, artifact_of(site, "0.1.0+cu116.torch1.13"))
    pick(page, "All")
    assert "--only-binary tiny,zed" in paste(page, "1.13.1+cu116")[0]


def test_gpus_have_names_and_ptx_needs_the_driver_of_its_real_compiler(site, visit, show):
    page = visit(f"{site.url}#torch=1.13&variant=cu116")
    assert fact(page, "Runs on").split("\n\n") == [
        "V100, RTX 20, T4, RTX 30, A10, RTX 40, L4\nwith driver 450.80 or later",
        "compiled for arch 7.0 7.5 8.6+PTX",
        "Not on H100, H200, B200, B300, RTX 50\nsince PyTorch's own build of this torch has no code for them",
    ]
    assert fact(page, "No code for").endswith("P100, GTX 10, P40, A100")
    old = artifact_of(site, "1.0b1+cu116.torch1.13")
    page = show(replace(old, archs="7.0+PTX"))
    paste(page, "1.13.1+cu116")
    assert "L4\nwith driver 520.61 or later, which compiles it at first use" in fact(page, "Runs on")


def test_the_table_and_the_landing_page_give_one_answer_on_gpus(site, visit):
    page = visit(f"{site.url}#torch=1.12&variant=cu113")
    answer = fact(page, "Runs on")
    page.goto(f"{site.url}artifacts.html#filter=1.12+cu113")
    assert page.locator("tbody tr:visible td").nth(5).inner_text() == answer
    assert "Not on H100" in answer and answer.count("H100") == 1


def test_the_page_and_inspect_agree_on_each_gpu(visit, kiln, binaries, tmp_path):
    library = binaries.extension(binaries.kernels("80 90a ptx90"))
    record = compiled.record(archs=("8.0", "9.0+PTX", "9.0a"))
    wheel = compiled.wheel(tmp_path, {"ext/_C.so": library}, record=record)
    tiny.add(tmp_path / "dist", wheel)
    page = visit(f"{(tmp_path / 'dist/index.html').as_uri()}#torch=2.11&variant=cu130")
    answers = [*fact(page, "Runs on").split("\n\n"), fact(page, "No code for")]
    for support in kiln("inspect", wheel, "--json").json["runs_on"]:
        answer = next(answer for answer in answers if support["gpus"] in answer)
        driver = re.search(r"driver ([\d.]+)", answer)
        assert (driver and driver[1], "first use" in answer) == (support["driver"], support["jit"])


class Proxy(QuietHandler):
    def translate_path(self, path):
        return super().translate_path(re.sub(r"^http://[^/]+", "", path))


def test_over_plain_http_pip_is_told_to_trust_the_host(site, visit, tmp_path):
    user = User(tmp_path, f"{site.root}/none", "2.9.1+cpu")
    with running(functools.partial(Proxy, directory=str(site.dist))) as server:
        host = f"{PLAIN_HOST}:{server.server_port}"
        user.variables |= {"HTTP_PROXY": server.url, "NO_PROXY": "127.0.0.1"}
        page = visit(f"http://{host}/")
        command = pick(page, "2.9", "CPU")[0]
        assert command == tiny.install_lines(artifact_of(site, "0.1.0+cpu.torch2.9"), f"http://{host}")[-1]
        assert user.type("pip", command.removesuffix(f" --trusted-host {host}")).returncode == 1
        user.type("pip", command)
    assert user.has() == "cpu.torch2.9"
    assert pick(page, "requirements.txt")[0].endswith(f"index.html\n--trusted-host {host}")
    assert "trusted" not in pick(page, "uv")[0]


def test_a_stable_version_comes_before_a_newer_candidate(site, visit):
    page = visit(site.url)
    assert "tiny==0.1.0+" in pick(page, "2.9", "CUDA 12.6")[0]
    assert "the pre-release 0.2.0rc1" in fact(page, "Version")
    assert "zed==1.0b1+" in pick(page, "zed", "1.13", "CUDA 11.6")[0]
    assert fact(page, "Version").startswith("a pre-release")


def test_tests_substitutions_and_the_version_hint_are_in_plain_words(site, visit):
    page = visit(f"{site.url}#package=zed&torch=1.13&variant=cu116")
    assert "+cu117 means CUDA 11.7" in page.inner_text("#reading")
    assert fact(page, "Tests") == "not run on a GPU: it installs and passes a quick check"
    assert fact(page, "Built how").split("; ")[:2] == [
        "compiled by CUDA 11.8 in place of CUDA 11.6",
        "compiled against torch 1.13.1+cu117 in place of 1.13.1+cu116",
    ]
    pick(page, "tiny")
    assert fact(page, "Tests") == "its kernels' tests passed on Test GPU"


def test_the_keyboard_is_enough(site, visit):
    page = visit(site.url, permissions=CLIPBOARD)
    page.keyboard.press("Tab")
    page.keyboard.type("2.9.1+cpu\n")
    for key in ["Tab", "Tab", "Tab", "Tab", "ArrowRight", "ArrowRight", "ArrowRight", "Tab", "ArrowRight"]:
        page.keyboard.press(key)
    assert chosen(page) == {"package": "tiny", "torch": "2.9", "variant": "cu126", "with": "uv"}
    for key in ["Tab", "Enter"]:
        page.keyboard.press(key)
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()").startswith('uv pip install "tiny==0.1.0+cu126')


def test_a_page_opened_from_disk_gives_a_command_that_installs(site, visit, tmp_path):
    page = visit((site.dist / "index.html").as_uri())
    for installer, variant in (("pip", "cpu"), ("uv", "cu126")):
        pick(page, installer)
        user = User(tmp_path / installer, f"{site.root}/none", f"2.9.1+{variant}")
        user.type(installer, paste(page, f"2.9.1+{variant}")[0].removeprefix("uv "))
        assert user.has() == f"{variant}.torch2.9"


def test_markup_stays_text(site, visit):
    page = visit(site.url)
    assert f"Speed of tiny on {MARKUP}" in page.inner_text("main")
    pick(page, "zed", "1.13", "CUDA 11.6")
    assert page.inner_text("main").count(MARKUP) == 2 and page.locator("img, b").count() == 0
    page.click("footer a")
    assert MARKUP in page.inner_text("tbody") and page.locator("img, b").count() == 0
    assert visit(site.url, java_script_enabled=False).locator("img, b").count() == 0


def test_the_chart_draws_each_ratio_and_marks_a_failure(site, visit):
    page = visit(site.url)
    failed, passed = page.locator("figure tr.failed"), page.locator("figure tr:not(.failed)")
    assert failed.inner_text().split()[:5] == ["cu128,", "torch", "2.11", "3.00\u00d7", "failed"]
    for row, ratio in ((failed, 3), (passed, 1)):
        best = row.locator("line").evaluate("line => line.x1.baseVal.value")
        assert row.locator("rect").bounding_box()["width"] == pytest.approx(ratio * best, rel=0.02)


def test_the_command_comes_first_and_a_laptop_shows_it_whole(site, visit):
    page = visit(
        site.url, viewport={"width": 1280, "height": 720}
    )  # a screen of 800, less the browser's bars
    install, *optional = pick(page, "1.12", "CUDA 11.3")
    assert "tiny==0.1.0+cu113.torch1.12" in install and len(optional) == 3
    box = page.locator("pre").first.bounding_box()
    assert page.evaluate("scrollY") == 0 and box["y"] + box["height"] < 620


def test_a_phone_has_the_command_on_its_first_screen(site, visit):
    page = visit(site.url, viewport=PHONE, is_mobile=True)
    page.select_option("[name=torch]", "2.11")
    page.select_option("[name=variant]", label="CUDA 13.0")
    for _ in ("chosen", "pasted"):
        command = page.locator("pre:visible").bounding_box()
        assert WHEEL in pick(page)[0] and command["y"] + command["height"] <= PHONE["height"]
        paste(page, "2.11.0+cu130")
    for tool in ("pip", "pyproject.toml", "conda"):
        page.select_option("[name=with]", tool)
        assert overflows(page) == []


def test_without_javascript_each_build_opens_to_its_commands(site, visit):
    page = visit(site.url, java_script_enabled=False, viewport=PHONE)
    assert pick(page) == [] and page.locator("#picker").is_hidden()
    for title in ("tiny", "torch 2.11, CUDA 12.8"):
        page.press(f"xpath=//summary[.='{title}']", "Enter")
    commands = pick(page)
    assert commands[0].endswith("-f https://THIS-SITE/whl/torch2.11/cu128/index.html")
    assert "torch==2.11.0+cu128" in commands[3] and len(commands) == 6
    assert overflows(page) == []
