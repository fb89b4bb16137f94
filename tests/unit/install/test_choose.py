"""Which build `install` takes for a torch, driver and GPU, and what it says of the others."""

from dataclasses import replace
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from torchkiln.host.gpu import Driver, Gpu
from torchkiln.host.torch_install import InstalledTorch
from torchkiln.install import choose
from torchkiln.model.artifact import Artifact
from torchkiln.model.torch import FormatName
from torchkiln.model.variant import CPU, Variant

ROCM = Variant("rocm", (6, 2))


def build(variant="cu128", torch="2.9", version="1.0", tags="py3-none-manylinux_2_24_x86_64", **fields):
    labelled = f"{version}+{variant}.torch{torch}"
    number = f"-{fields['build_number']}" if "build_number" in fields else ""
    path = f"whl/{variant}/a-{labelled}{number}-{tags}.whl"
    defaults = {"archs": "" if variant == "cpu" else "7.5 8.0 9.0+PTX", "cxx11_abi": True}
    return Artifact(
        path, "0", 1, FormatName.WHEEL, "a", labelled, Variant.parse(variant), torch, **(defaults | fields)
    )


def conda_build(python):
    repodata = {"build": f"cu128_torch2.9_py{python}_0"}
    return replace(
        build(),
        path=f"conda/linux-64/a-1-{repodata['build']}.conda",
        format=FormatName.CONDA,
        repodata=repodata,
    )


def machine(variant="cu128", gpus=("8.6",), cuda="12.8", **fields):
    torch = InstalledTorch(
        f"2.9.1+{variant}",
        "2.9",
        ROCM if variant == "rocm6.2" else Variant.parse(variant),
        True,
        Path("torch"),
    )
    found = choose.InstallTarget("3.11", "2.28", "x86_64", torch)
    driver = Driver("535.1", cuda) if cuda else None
    return replace(found, driver=driver, gpus=tuple(Gpu("GPU", arch) for arch in gpus), **fields)


def judge(entries, where, versions="", variant=None):
    return choose.judge(entries, where, SpecifierSet(versions), variant)


@pytest.mark.parametrize(
    ("entry", "where", "objection"),
    [
        (build(), machine(), None),
        (build(), machine(gpus=(), cuda=None), None),
        (build(), machine(cuda="12.2"), None),
        (build(), machine(gpus=("12.0",)), None),
        (build(), machine(gpus=("6.1", "8.0")), None),
        (build("cu126"), machine(), None),
        (build("cpu"), machine("cpu"), None),
        (build(tags="cp39-abi3-manylinux2014_x86_64"), machine(), None),
        (build(torch="2.10"), machine(), "built for torch 2.10, not 2.9"),
        (build(requires=("torch==2.9.0",)), machine(), "would replace 2.9.1+cu128"),
        (build(cxx11_abi=False), machine(), "old C++ ABI"),
        (build("cpu"), machine(), "has no GPU code"),
        (build(), machine("cpu"), "a CUDA build, and torch is cpu"),
        (build(), machine("rocm6.2"), "a CUDA build, and torch is rocm6.2"),
        (build("cu118"), machine(), "built with CUDA 11.8, and torch with 12.8"),
        (build("cu129"), machine(), "a newer CUDA than torch's cu128"),
        (build("cu130"), machine("cu130"), "needs driver 580.65, and this one is 535.1"),
        (build(driver_cuda="12.4"), machine(cuda="12.2"), "needs driver 550.54, and this one is 535.1"),
        (build(), machine(gpus=("7.0",)), "has no code for GPU (7.0)"),
        (build(archs="8.7"), machine(gpus=("8.9",)), "has no code for GPU (8.9)"),
        (build(archs="9.0a+PTX"), machine(gpus=("10.0",)), "has no code for GPU (10.0)"),
        (build(archs="7.5+PTX"), machine(cuda="12.2"), "only PTX for GPU (8.6), which is too new"),
        (build(tags="cp310-cp310-linux_x86_64"), machine(), "for Python 3.10, not 3.11"),
        (build(requires_python=">=3.12"), machine(), "needs Python >=3.12"),
        (build(), machine(glibc="2.17"), "needs glibc 2.24"),
        (build(), machine(processor="aarch64"), "for another platform"),
        (build(yanked=True), machine(), "yanked"),
        (conda_build("311"), machine(), "a conda package"),
        (conda_build("39"), machine(conda_variant=Variant.parse("cu128")), "for Python 3.9, not 3.11"),
        (conda_build("311"), machine("cu126", conda_variant=Variant.parse("cu128")), None),
        (
            conda_build("311"),
            machine(conda_variant=Variant.parse("cu129")),
            "this conda environment has cu129",
        ),
    ],
)
def test_each_objection(entry, where, objection):
    [verdict] = judge([entry], where)
    if objection is None:
        assert verdict.objections == ()
    else:
        [found] = verdict.objections
        assert objection in found


def test_the_exact_variant_comes_first_then_the_newest_release():
    best = build(version="1.10")
    rivals = [build("cu126", version="2.0"), build(version="1.9"), build(version="3.0rc1"), build("cpu")]
    assert judge([*rivals, best], machine())[0].artifact == best
    assert judge([*rivals, best], machine(), "==1.9")[0].artifact == rivals[1]
    assert judge([*rivals, best], machine(), variant=CPU)[0] == choose.Verdict(rivals[3], ())


def test_a_conda_torch_gets_the_conda_package():
    assert (
        judge([build(), conda_build("311")], machine(conda_variant=Variant.parse("cu128")))[0].artifact.format
        == "conda"
    )


def test_a_build_that_the_installer_would_pass_over_is_not_promised():
    first, second = build(), build(build_number=1, archs="9.0")
    assert all(verdict.objections for verdict in judge([first, second], machine()))
    assert judge([first, replace(second, yanked=True)], machine())[0] == choose.Verdict(first, ())


def test_the_reasons_name_each_gpu():
    assert choose.reasons(build(), machine(gpus=("8.6", "12.0", "6.1")))[1:] == [
        "it has code for GPU (8.6)",
        "it has PTX for GPU (12.0)",
        "has no code for GPU (6.1), only for 7.5 8.0 9.0+PTX",
    ]
