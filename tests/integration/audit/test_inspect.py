import json
import subprocess
import zipfile

import pytest

from support import artifacts as tiny
from support.binaries import conda_package, wheel
from torchkiln.archives.unpack import unpack
from torchkiln.binary.elf import read_elf, text_sha256
from torchkiln.build import record
from torchkiln.index import tree
from torchkiln.model.archs import oldest_driver
from torchkiln.model.variant import Variant
from torchkiln.toolchain import conda

MIXED = "80 90a 100f ptx90"
MIXED_ARCHS = ["sm_80", "sm_90a", "sm_100f", "compute_90"]


def archs(binary):
    return [code["arch"] for code in binary["device_code"]]


@pytest.mark.parametrize("mode", ["none", "speed", "size"])
def test_fatbins_plain_lz4_and_zstd(kiln, binaries, mode):
    flags = ["--no-compress"] if mode == "none" else [f"--compress-mode={mode}", "-Xfatbin=-compress-all"]
    library = binaries.extension(binaries.kernels(MIXED, *flags))
    (binary,) = kiln("inspect", library, "--json").json["binaries"]
    assert archs(binary) == MIXED_ARCHS
    assert binary["cuda_compilers"] == ["13.0"]
    section = next(section for section in read_elf(library).sections if section.name == ".nv_fatbin")
    assert sum(code["bytes"] for code in binary["device_code"]) == section.size - 16
    assert (binary["cxx11_abi"], binary["needed"][:2]) == (True, ["libc10.so", "libtorch_cpu.so"])
    assert binary["host_compilers"][-1].startswith("gcc 11.")


def test_device_code_is_found_by_content(kiln, binaries, tmp_path):
    cubin = binaries.nvcc("k.cubin", "-cubin", "-arch=sm_90a")
    ptx = binaries.nvcc("kernel.ptx", "-ptx", "-arch=compute_75").read_bytes()
    files = {
        "ext/a.dat": cubin,
        "ext/b.txt": b"\xef\xbb\xbf" + ptx.replace(b"\n", b"\r\n"),
        "ext/c.o": binaries.kernels(MIXED),
        "ext/d.pack": bytes((1 << 20) - 3) + cubin.read_bytes() + ptx + bytes(9),
        "ext/manual.md": b"An example:\n" + ptx,
        "ext/empty": b"",
    }
    for path in (
        wheel(tmp_path, files),
        conda_package(tmp_path, files),
        conda_package(tmp_path, files, old=True),
    ):
        found = {b["path"].rpartition("/")[2]: b for b in kiln("inspect", path, "--json").json["binaries"]}
        assert {name: archs(binary) for name, binary in found.items()} == {
            "a.dat": ["sm_90a"],
            "b.txt": ["compute_75"],
            "c.o": MIXED_ARCHS,
            "d.pack": ["sm_90a", "compute_75"],
        }
        assert [code["bytes"] for code in found["d.pack"]["device_code"]] == [cubin.stat().st_size, len(ptx)]


def test_a_jetson_cubin_serves_only_its_board(kiln, binaries):
    library = binaries.extension(binaries.kernels("87"))
    supports = kiln("inspect", library, "--json").json["runs_on"]
    assert [support["arch"] for support in supports if support["by"]] == ["8.7"]
    assert "no code for GPUs of arch 8.9;" in kiln("audit", library, "--cuda-arch", "8.7;8.9").out
    desktop = binaries.extension(binaries.kernels("80"))
    assert "no code for GPUs of arch 8.7;" in kiln("audit", desktop, "--cuda-arch", "8.7;8.9").out


def test_gpus_drivers_and_savings(kiln, binaries):
    found = kiln("inspect", binaries.extension(binaries.kernels(MIXED)), "--json").json
    by = {support["arch"]: support["by"] for support in found["runs_on"]}
    assert [by[gpu] for gpu in ("7.5", "8.6", "9.0", "10.3", "12.0")] == [None, *MIXED_ARCHS]
    assert {support["driver"] for support in found["runs_on"] if support["by"]} == {"580.65"}
    savings = {saving["arch"]: saving for saving in found["savings"]}
    assert savings["sm_80"]["lost"] == ["8.0", "8.6", "8.9"]
    assert (savings["sm_90a"]["lost"], savings["sm_90a"]["to_ptx"]) == ([], ["9.0"])
    assert savings["compute_90"]["loses_future"]
    without = kiln("inspect", binaries.extension(binaries.kernels(MIXED.removeprefix("80"))), "--json").json
    device_bytes = [sum(c["bytes"] for c in f["binaries"][0]["device_code"]) for f in (found, without)]
    assert device_bytes[0] - device_bytes[1] == savings["sm_80"]["bytes"]


@pytest.mark.parametrize(
    ("mode", "cuda", "driver"),
    [("speed", "12.0", "525.60"), ("size", "12.4", "550.54"), ("balance", "12.4", "550.54")],
)
def test_kernels_packed_with_zstd_need_the_driver_of_cuda_12_4(kiln, tmp_path, mode, cuda, driver):
    tools = conda.environment("fatbinary12.8", ["cuda-nvcc-tools=12.8"]).path / "bin"
    (tmp_path / "k.ptx").write_text(".version 8.0\n.target sm_80\n.address_size 64\n.entry k() { ret; }\n")
    (tmp_path / "tree").mkdir()
    subprocess.run([tools / "ptxas", "-arch=sm_80", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
    packing = ["--compress-all", f"--compress-mode={mode}", "--image3=kind=elf,sm=80,file=k.cubin"]
    subprocess.run([tools / "fatbinary", "--create=tree/k.fatbin", *packing], cwd=tmp_path, check=True)
    found = kiln("inspect", tmp_path / "tree", "--json").json["runs_on"]
    assert {(one["cuda"], one["driver"]) for one in found if one["by"]} == {(cuda, driver)}

    # An index says the same, from the record of the build.
    recorded = record.driver_cuda(Variant.parse("cu128"), tmp_path / "tree")
    tiny.add(tmp_path / "dist", tiny.wheel(tmp_path, "cu128", "2.11.0", driver_cuda=recorded))
    (listed,) = tree.artifacts(tmp_path / "dist")
    assert oldest_driver(listed.oldest_cuda, is_ptx=False) == driver
    assert f"driver {driver} or later" in (tmp_path / "dist/artifacts.html").read_text()


def test_who_needs_each_library(kiln, binaries, env, tmp_path):
    base = binaries.library("", name="libbase.so.1")
    files = {
        "ext/__init__.py": b"ctypes.CDLL(here / 'libloaded.so')\nraise SystemExit('was run')\n",
        "ext/_C.so": binaries.library('extern "C" void PyInit__C() {}', base),
        "ext/libbase.so.1": base,
        "ext/libloaded.so": binaries.library(
            'const char* next() { return "libplugin.so"; }', name="libloaded.so"
        ),
        "ext/libplugin.so": binaries.library("", name="libplugin.so"),
        "ext/libspare.so": binaries.library("", name="libspare.so"),
    }

    def roles(*words):
        binaries = kiln("inspect", *words, "--json").json["binaries"]
        return {b["path"]: (b["role"], *b["needed_by"], *b["named_by"]) for b in binaries}

    expected = {
        "ext/_C.so": ("module",),
        "ext/libbase.so.1": ("linked", "ext/_C.so"),
        "ext/libloaded.so": ("named", "ext/__init__.py"),
        "ext/libplugin.so": ("named", "ext/libloaded.so"),
        "ext/libspare.so": ("unreferenced",),
    }
    assert roles(wheel(tmp_path, files)) == expected
    unpack(wheel(tmp_path, files), env.site)
    unpack(
        wheel(tmp_path, {"other/_C.so": binaries.library("", files["ext/libspare.so"])}, name="other"),
        env.site,
    )
    assert roles("EXT", "--interpreter", env.python) == {
        **expected,
        "ext/libspare.so": ("linked", "other/_C.so"),
    }


def test_compare_gives_the_largest_cause_first_and_adds_up(kiln, binaries, tmp_path):
    small = wheel(tmp_path, {"ext/_C.so": binaries.extension(binaries.kernels(MIXED))}, "1.0")
    files = {"ext/_C.so": binaries.extension(binaries.kernels()), "ext/tables.py": bytes(90_000)}
    large = wheel(tmp_path, files, "2.0", requires=["torch", "Nvidia_Cublas"])
    found = kiln("inspect", large, "--compare", small, "--json").json["compare"]
    sizes = [sum(entry.file_size for entry in zipfile.ZipFile(path).infolist()) for path in (large, small)]
    for changes in (found["causes"], found["files"]):
        assert sum(change["bytes"] for change in changes) == found["bytes"] == sizes[0] - sizes[1]
        assert changes == sorted(changes, key=lambda change: -abs(change["bytes"]))
    assert (found["causes"][0]["cause"], found["causes"][0]["mostly"]) == ("Python files", "ext/tables.py")
    assert found["added_requirements"] == ["nvidia-cublas"]
    assert "device code sm_120" in kiln("inspect", large, "--compare", small).out


def test_names_stay_text_on_the_page_and_the_terminal(kiln, binaries, tmp_path):
    path = wheel(tmp_path, {'ext/<script>"\x1b[2J.so': binaries.extension(binaries.kernels())})
    page = tmp_path / "sizes.html"
    done = kiln("inspect", path, "--compare", binaries.extension(), "--html", page)
    assert "\x1b" not in done.out + kiln("inspect", path).out
    for text in (page.read_text(), kiln("inspect", path, "--html").out):
        assert "<script" not in text
        assert "&lt;script&gt;" in text
        assert 'title="sm_120: ' in text
    before = path.read_bytes()
    assert kiln("inspect", path, "--html", path).status == 2
    assert path.read_bytes() == before


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_symbols_are_read_without_a_section_table(binaries, tmp_path, style):
    library = binaries.extension(f"-Wl,--hash-style={style}")
    content = bytearray(library.read_bytes())
    content[40:48], content[60:64] = bytes(8), bytes(4)
    (tmp_path / "bare.so").write_bytes(content)
    whole, bare = read_elf(library), read_elf(tmp_path / "bare.so")
    assert "run" in bare.defined
    assert (bare.defined, bare.undefined, bare.needed) == (whole.defined, whole.undefined, whole.needed)


def test_the_text_hash_follows_the_code_alone(binaries):
    assert text_sha256(binaries.extension()) == text_sha256(binaries.extension("-s"))
    assert text_sha256(binaries.extension()) != text_sha256(binaries.extension(calls="at::relu(2);"))


def test_conda_packages_unpack_with_their_info(tmp_path):
    for old in (False, True):
        unpack(conda_package(tmp_path, {"ext/a.py": b"a"}, old=old), tmp_path / str(old))
        assert (tmp_path / str(old) / "lib/python3.11/site-packages/ext/a.py").read_text() == "a"
        assert json.loads((tmp_path / str(old) / "info/index.json").read_text())["name"] == "ext"
