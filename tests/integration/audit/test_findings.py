"""Each finding code, on files that gcc and nvcc really compiled."""

import pytest

from support.binaries import conda_package, record, wheel
from support.wheels import check_file
from torchkiln.audit.libraries import unused_libraries
from torchkiln.audit.names import oldest_policy
from torchkiln.binary.elf import read_elf
from torchkiln.model.records import Substitution
from torchkiln.model.variant import Variant

CPU = "1.0+cpu.torch2.11"
CUDA_LINKS = ("c10", "torch_cpu", "c10_cuda", "cudart")
CUDA_CALLS = "at::relu(c10::cuda::device_count() + cudaGetLastError()); c10::warn({});"
NEEDS_GLIBC_2_28 = 'extern "C" int statx(); int call() { return statx(); }'


def codes(path, **promises):
    return {(finding.code, finding.severity) for finding in check_file(path, **promises)}


def only(path, code, **promises):
    (finding,) = [finding for finding in check_file(path, **promises) if finding.code == code]
    return finding


@pytest.fixture
def sound(binaries):
    return {"ext/_C.so": binaries.extension(binaries.kernels())}


@pytest.fixture
def site(binaries, tmp_path):
    return [binaries.install_torch(tmp_path / "site")]


def test_sound_packages_have_no_finding(binaries, sound, site, tmp_path):
    for path in (
        wheel(tmp_path, sound),
        wheel(tmp_path, {"ext/_C.so": binaries.extension()}, CPU),
        conda_package(tmp_path, sound),
        conda_package(tmp_path, sound, old=True),
    ):
        assert check_file(path) == check_file(path, site_packages=site, ours=True) == []


@pytest.mark.parametrize(
    "label", ["", "+cu130", "+pt211cu130", "+cu13torch2.11cxx11abiTRUE", "+torch2.11.0.cuda13.0", "+g1a2b3c4"]
)
def test_other_projects_labels_raise_no_alarm(sound, tmp_path, label):
    assert check_file(wheel(tmp_path, sound, f"1.0{label}")) == []


def test_no_device_code(binaries, tmp_path):
    assert codes(wheel(tmp_path, {"ext/_C.so": binaries.extension()})) == {("no-device-code", "error")}


def test_images_without_a_kernel_are_no_device_code(binaries, tmp_path):
    empty = binaries.extension(binaries.kernels("75 ptx75", source="int host_only() { return 1; }"))
    assert codes(wheel(tmp_path, {"ext/_C.so": empty})) == {("no-device-code", "error")}


def test_the_bytes_count_and_not_the_record(binaries, tmp_path):
    files = {"ext/_C.so": binaries.extension(binaries.kernels("90 ptx90"))}
    finding = only(wheel(tmp_path, files, record=record(archs=("8.0", "9.0+PTX"))), "missing-arch")
    assert "arch 8.0;" in finding.message


def test_a_bundled_nvidia_library_does_not_stand_in_for_kernels(binaries, tmp_path):
    files = {
        "ext/_C.so": binaries.extension(),
        "ext.libs/libnvjpeg.so.13": binaries.library("", binaries.kernels()),
    }
    assert codes(wheel(tmp_path, files)) == {("no-device-code", "error")}


def test_calling_only_nvidias_libraries_is_no_error(binaries, tmp_path):
    npp = binaries.library('extern "C" void nppiCopy() {}', name="libnppc.so.13")
    files = {"ext/_C.so": binaries.library('extern "C" void nppiCopy(); void run() { nppiCopy(); }', npp)}
    assert only(wheel(tmp_path, files), "no-device-code").severity == "warning"


def test_cuda_in_cpu_build(binaries, sound, tmp_path):
    assert "holds kernels" in only(wheel(tmp_path, sound, CPU), "cuda-in-cpu-build").message
    linked = {"ext/_C.so": binaries.extension(calls=CUDA_CALLS, links=CUDA_LINKS)}
    assert (
        "needs libc10_cuda.so, libcudart.so.13"
        in only(wheel(tmp_path, linked, CPU), "cuda-in-cpu-build").message
    )
    hidden = {"ext/_C.so": binaries.extension(), "ext/weights.bin": binaries.nvcc("k.cubin", "-cubin")}
    assert only(wheel(tmp_path, hidden, CPU), "cuda-in-cpu-build").path == "ext/weights.bin"


def test_missing_arch(binaries, tmp_path):
    path = wheel(tmp_path, {"ext/_C.so": binaries.extension(binaries.kernels("80 90a"))})
    assert "arch 7.5, 10.0, 12.0;" in only(path, "missing-arch").message
    assert codes(path, archs=("8.0", "8.9", "9.0")) == codes(path, archs=()) == {("no-ptx", "warning")}


def test_leaving_old_gpus_out_is_an_error_only_where_they_were_promised(binaries, tmp_path):
    path = wheel(
        tmp_path, {"ext/_C.so": binaries.extension(binaries.kernels("80 90 100 120 ptx120"))}, "1.0+cu130"
    )
    assert codes(path) == {("missing-arch", "warning")}
    assert codes(path, variant=Variant.parse("cu130")) == {("missing-arch", "error")}


def test_ptx_only_arch_names_nvccs_default(binaries, tmp_path):
    path = wheel(tmp_path, {"ext/_C.so": binaries.nvcc("_C.so", "-shared", "-cudart=none")})
    assert codes(path) == {("ptx-only-arch", "warning")}
    finding = only(path, "ptx-only-arch", ours=True)
    assert finding.severity == "error"
    assert "never reached the compiler" in finding.fix


def test_ptx_alone_is_no_error_where_the_compiler_has_no_cubins(binaries, tmp_path):
    files = {"ext/kernel.ptx": binaries.nvcc("kernel.ptx", "-ptx", "-arch=compute_75")}
    for version, severity in (("10.2.89", "warning"), ("11.3.109", "error")):
        built = record(archs=("7.5+PTX",), compilers={"nvrtc": version})
        assert codes(wheel(tmp_path, files, record=built), ours=True) == {("ptx-only-arch", severity)}


def test_one_library_of_two_that_lost_its_archs(binaries, sound, tmp_path):
    path = wheel(tmp_path, {**sound, "ext/_other.so": binaries.extension(binaries.kernels("90 ptx90"))})
    assert only(path, "missing-arch").severity == "warning"
    finding = only(path, "missing-arch", ours=True)
    assert (finding.severity, finding.path) == ("error", "ext/_other.so")


def test_wrong_cuda(binaries, sound, tmp_path):
    assert (
        "compiled by CUDA 13.0" in only(wheel(tmp_path, sound, "1.0+cu128.torch2.11"), "wrong-cuda").message
    )
    old = binaries.library('extern "C" int cudaGetLastError() { return 0; }', name="libcudart.so.12")
    files = {"ext/_C.so": binaries.extension(binaries.kernels(), calls="cudaGetLastError();", links=[old])}
    assert only(wheel(tmp_path, files), "wrong-cuda").message.startswith("needs libcudart.so.12,")
    assert codes(wheel(tmp_path, sound), variant=Variant.parse("cu132")) == set()


def test_one_fitting_backend_of_several_is_enough(binaries, tmp_path):
    old = binaries.library("", name="libcudart.so.12")
    files = {
        "ext/libx_cuda128.so": binaries.library("", old),
        "ext/libx_cuda130.so": binaries.library("", binaries.kernels()),
    }
    assert ("wrong-cuda", "error") not in codes(wheel(tmp_path, files))
    del files["ext/libx_cuda130.so"]
    assert ("wrong-cuda", "error") in codes(wheel(tmp_path, files))


def test_abi_mismatch(binaries, site, tmp_path):
    old = {"ext/_C.so": binaries.extension(binaries.kernels(), abi=0)}
    assert "torch 2.11 has the new" in only(wheel(tmp_path, old), "abi-mismatch").message
    assert (
        "its label says"
        in only(wheel(tmp_path, old, "1.0+cu13torch2.11cxx11abiTRUE"), "abi-mismatch").message
    )
    honest = wheel(tmp_path, old, "1.0+cu13torch2.11cxx11abiFALSE")
    assert codes(honest) == set()
    assert codes(honest, site_packages=site) == {("abi-mismatch", "error"), ("unresolved-symbol", "error")}


def test_condas_torch_has_the_new_abi_where_the_wheel_has_the_old(binaries, tmp_path):
    files = {"ext/_C.so": binaries.extension()}
    conda = conda_package(
        tmp_path, files, build="cpu_torch1.12_py310_0", depends=["pytorch >=1.12.1,<1.13.0a0"]
    )
    assert codes(conda) == set()
    assert codes(wheel(tmp_path, files, "1.0+cpu.torch1.12", requires=["torch==1.12.*"])) == {
        ("abi-mismatch", "error")
    }


def test_glibc_too_new(binaries, tmp_path):
    library = binaries.library(NEEDS_GLIBC_2_28)
    assert oldest_policy([read_elf(library)]) == "2.28"
    files = {"ext/_C.so": library}
    assert (
        codes(wheel(tmp_path, files, CPU))
        == codes(wheel(tmp_path, files, CPU, tag="py3-none-linux_x86_64"))
        == set()
    )
    old_tag = wheel(tmp_path, files, CPU, tag="py3-none-manylinux2014_x86_64.manylinux_2_28_x86_64")
    assert "GLIBC_2.28" in only(old_tag, "glibc-too-new").message
    conda = conda_package(tmp_path, files, build="cpu_0", depends=["__glibc >=2.17,<3.0.a0"])
    assert codes(conda) == codes(old_tag) == {("glibc-too-new", "error")}


def test_libstdcxx_counts_towards_the_tag(binaries, tmp_path):
    library = binaries.library("#include <string>\nvoid add(std::string& text) { text.append(99, 'x'); }")
    assert oldest_policy([read_elf(library)]) == "2.24"
    path = wheel(tmp_path, {"ext/_C.so": library}, CPU, tag="py3-none-manylinux_2_17_x86_64")
    assert "GLIBCXX_3.4.21" in only(path, "glibc-too-new").message


def test_label_mismatch(sound, tmp_path):
    plain = wheel(tmp_path, sound, "1.0")
    renamed = plain.rename(plain.with_name(plain.name.replace("1.0", "1.0+cu130")))
    assert "METADATA says ext 1.0" in only(renamed, "label-mismatch").message
    assert (
        "requires torch==2.10.*"
        in only(wheel(tmp_path, sound, requires=["torch==2.10.*"]), "label-mismatch").message
    )
    assert (
        "record says cu132" in only(wheel(tmp_path, sound, record=record("cu132")), "label-mismatch").message
    )
    conda = conda_package(tmp_path, sound)
    assert codes(conda.rename(conda.with_name("ext-1.0-cpu_0.conda"))) == {("label-mismatch", "error")}
    other_python = {"ext/_C.cpython-310-x86_64-linux-gnu.so": sound["ext/_C.so"]}
    assert codes(wheel(tmp_path, other_python, tag="cp311-cp311-linux_x86_64")) == {
        ("label-mismatch", "error")
    }


@pytest.mark.parametrize("requires", [[], ["torch"], ["torch>=2.11"], ["torch==2.11.*; extra == 'gpu'"]])
def test_loose_torch_pin(sound, tmp_path, requires):
    finding = only(wheel(tmp_path, sound, requires=requires), "loose-torch-pin")
    assert (finding.severity, "at::relu(int)" in finding.message) == ("error", True)


def test_the_stable_abi_needs_no_pin(binaries, site, tmp_path):
    files = {"ext/_C.so": binaries.extension(calls="aoti_torch_dtype_float32();", links=["torch_cpu"], abi=0)}
    assert codes(wheel(tmp_path, files, "1.0", requires=["torch>=2.9"]), site_packages=site) == set()


def test_unresolved_symbol_is_named_demangled(binaries, site, tmp_path):
    files = {"ext/_C.so": binaries.extension(calls="at::added_later(at::relu(1), 2); c10::warn({});")}
    finding = only(wheel(tmp_path, files, CPU), "unresolved-symbol", site_packages=site)
    assert finding.message.endswith("lacks: at::added_later(int, float)")


def test_a_function_whose_source_was_left_out(binaries, site, tmp_path):
    files = {
        "ext/_C.so": binaries.extension(calls="void cudaless(); cudaless(); at::relu(1); c10::warn({});")
    }
    assert "left out" in only(wheel(tmp_path, files, CPU), "unresolved-symbol", site_packages=site).fix


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ('extern "C" void cublasCreate_v2(); auto use = cublasCreate_v2;', 'libraries=["cublas"]'),
        ('extern "C" void cuInit(); auto use = cuInit;', 'libraries=["cuda"]'),
        ('extern "C" void GOMP_parallel(); auto use = GOMP_parallel;', "-fopenmp"),
        ("void launch(int); void launch(long) { launch(1); }", "the same parameter types"),
        ("namespace at { void hidden(); } auto use = at::hidden;", "does not export"),
    ],
)
def test_the_advice_for_a_missing_symbol_follows_its_cause(binaries, site, tmp_path, source, advice):
    path = wheel(tmp_path, {"ext/_C.so": binaries.library(source)}, CPU)
    assert advice in only(path, "unresolved-symbol", site_packages=site, ours=True).fix


def test_relocatable_device_code_without_a_device_link(binaries, site, tmp_path):
    path = wheel(tmp_path, {"ext/_C.so": binaries.library("", binaries.nvcc("k.o", "-dc"))})
    assert "dlink=True" in only(path, "unresolved-symbol", site_packages=site, ours=True).fix


def test_a_cuda_build_beside_a_cuda_and_a_cpu_torch(binaries, site, tmp_path):
    path = wheel(
        tmp_path, {"ext/_C.so": binaries.extension(binaries.kernels(), calls=CUDA_CALLS, links=CUDA_LINKS)}
    )
    assert codes(path) == codes(path, site_packages=site, ours=True) == {("needs-cuda-torch", "warning")}
    cpu = [binaries.install_torch(tmp_path / "cpu", "2.11.0+cpu")]
    finding = only(path, "unresolved-symbol", site_packages=cpu, ours=True)
    assert finding.message.startswith("needs libc10_cuda.so, libcudart.so.13,")


def test_a_split_library_that_the_labels_torch_lacks(binaries, site, tmp_path):
    split = binaries.library("", name="libtorch_cuda_cu.so")
    library = binaries.extension(binaries.kernels(), links=["c10", "torch_cpu", split])
    path = wheel(tmp_path, {"ext/_C.so": library})
    for target in ([], site):
        assert "libtorch_cuda_cu.so" in only(path, "unresolved-symbol", site_packages=target).message
    assert unused_libraries(read_elf(library), site) == ["libtorch_cuda_cu.so"]


def test_an_optional_plugin_may_lack_its_library(binaries, site, tmp_path):
    plugin = {"ext/_video.so": binaries.extension(binaries.library("", name="libnowhere.so.1"))}
    assert codes(wheel(tmp_path, plugin, CPU), site_packages=site) == {("unresolved-symbol", "error")}
    path = wheel(tmp_path, {**plugin, "ext/_C.so": binaries.extension()}, CPU)
    assert codes(path, site_packages=site) == {("unresolved-symbol", "warning")}
    assert codes(path, site_packages=site, ours=True) == {("unresolved-symbol", "error")}


def test_nothing_specific_to_a_sibling_torch_may_be_needed(binaries, site, tmp_path):
    def audit(variant, library):
        built = record(variant, substitutions=(Substitution("torch", f"2.11.0+{variant}", "2.11.0+cu130"),))
        path = wheel(tmp_path, {"ext/_C.so": library}, f"1.0+{variant}.torch2.11", record=built)
        return {code for code, _ in codes(path, site_packages=site, ours=True)} & {"unresolved-symbol"}

    runtime = 'extern "C" int cudaGetLastError() { return 0; }'
    for name, expected in (("libcudart.so.12", set()), ("libcudart-0a1b2c3d.so.13", {"unresolved-symbol"})):
        links = [binaries.library(runtime, name=name), "torch_cpu"]
        assert (
            audit("cu128", binaries.extension(calls="at::relu(cudaGetLastError());", links=links)) == expected
        )
    assert audit("cpu", binaries.extension()) == set()
    assert audit("cpu", binaries.extension(calls="at::cuda::blas_handle();", links=["torch_cuda"])) == {
        "unresolved-symbol"
    }


@pytest.mark.parametrize(
    ("name", "severity"),
    [
        ("libtorch_cpu-1a2b3c4d.so", "error"),
        ("libc10.so", "error"),
        ("libcuda-1a2b3c4d.so.580.65.06", "error"),
        ("libgomp-a34b3233.so.1.0.0", "warning"),
        ("libcudart.faf08d9a.so.13", "warning"),
    ],
)
def test_bundled_library(binaries, sound, tmp_path, name, severity):
    files = {**sound, f"ext.libs/{name}": binaries.library("", name=name)}
    assert codes(wheel(tmp_path, files)) == {("bundled-library", severity)}


def test_a_package_without_torch_may_bundle_openmp(binaries, tmp_path):
    files = {
        "ext/_C.so": binaries.library(""),
        "ext.libs/libgomp-a34b3233.so.1": binaries.library("", name="libgomp.so.1"),
    }
    assert codes(wheel(tmp_path, files, "1.0", requires=[])) == set()


def test_unused_library(binaries, site, tmp_path):
    library = binaries.extension(
        binaries.kernels(), calls=CUDA_CALLS, links=(*CUDA_LINKS, "torch", "torch_cuda")
    )
    for target in ([], site):
        finding = only(wheel(tmp_path, {"ext/_C.so": library}), "unused-library", site_packages=target)
        assert (finding.severity, finding.message.split(",")[0]) == ("warning", "links libtorch_cuda.so")
    assert unused_libraries(read_elf(library), site) == ["libtorch.so", "libtorch_cuda.so"]


def test_the_only_way_to_a_symbol_is_not_unused(binaries, site):
    assert unused_libraries(read_elf(binaries.extension(links=["torch"])), site) == []


def test_no_ptx(binaries, tmp_path):
    files = {"ext/_C.so": binaries.extension(binaries.kernels("75 80 90 100 120 ptx90a"))}
    assert codes(wheel(tmp_path, files)) == {("no-ptx", "warning")}


def test_build_path_leak(binaries, tmp_path):
    files = {"ext/_C.so": binaries.extension("-Wl,-rpath,$ORIGIN/lib:/home/builder/lib")}
    finding = only(wheel(tmp_path, files, CPU), "build-path-leak")
    assert (finding.severity, "in /home/builder/lib," in finding.message) == ("warning", True)


def test_the_command(kiln, binaries, sound, env, tmp_path):
    good, bad = wheel(tmp_path, sound), wheel(tmp_path, sound, CPU)
    assert kiln("audit", good, "--json").json == {"schema": 1, "ok": True, "findings": [], "stable_abi": {}}
    done = kiln("audit", good, bad, "--json")
    assert (done.status, done.json["ok"]) == (1, False)
    assert [(row["code"], row["file"]) for row in done.json["findings"]] == [("cuda-in-cpu-build", str(bad))]
    assert "error [label-mismatch]" in kiln("audit", good, "--torch", "2.10").out
    assert "arch 7.0;" in kiln("audit", good, "--variant", "CUDA13.0", "--cuda-arch", "Volta, sm_86").out
    binaries.install_torch(env.site, "2.10.0+cpu")
    assert "but torch 2.10.0+cpu is installed" in kiln("audit", good, "--interpreter", env.python).out


def test_a_waiver_is_shown_and_passes(kiln, sound, tmp_path):
    path = wheel(
        tmp_path, sound, requires=["torch"], record=record(waivers={"loose-torch-pin": "on purpose"})
    )
    done = kiln("audit", path)
    assert (done.status, "reason: on purpose" in done.out) == (0, True)
    assert codes(path) == {("loose-torch-pin", "error")}
