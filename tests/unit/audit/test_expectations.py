import json
import random
import re
import string
from importlib import resources

import pytest

from torchkiln.audit import names
from torchkiln.audit.names import needed_glibcs, oldest_policy
from torchkiln.binary import mangling
from torchkiln.binary.elf import Elf
from torchkiln.formats import pins
from torchkiln.formats.base import Metadata
from torchkiln.model import label
from torchkiln.model.torch import FormatName


def pin(format, *requires):
    core = "".join(f"Requires-Dist: {line}\n" for line in requires).encode()
    index = {"depends": list(requires)} if format == "conda" else None
    return pins.of(
        Metadata(FormatName(format), "ext", "1", core, index, None, (), ("cp310-cp310-linux_x86_64",))
    )


@pytest.mark.parametrize(
    ("format", "requires", "only"),
    [
        ("wheel", ["torch==2.4.*"], "2.4"),
        ("wheel", ["Torch (==1.12)"], "1.12"),
        ("wheel", ["torch~=2.4.1"], "2.4"),
        ("wheel", ["torch==2.4.0+cu118"], "2.4"),
        ("wheel", ["torch==2.9.0.dev20250801"], "2.9"),
        ("wheel", ["torch>=2.4,<2.5"], "2.4"),
        ("wheel", ["torch>=2.4.0a0", "torch<2.5.0a0"], "2.4"),
        ("wheel", ["torch==2.4.1; python_version < '3.11'", "torch==2.5.1; python_version >= '3.11'"], "2.4"),
        ("wheel", ["torch==2.4.1; sys_platform == 'linux'", "torch==2.2.2; sys_platform == 'darwin'"], "2.4"),
        ("wheel", ["torch~=2.4"], None),
        ("wheel", ["torch>=2.4,<=2.5"], None),
        ("wheel", ["torchvision==0.19.*"], None),
        ("conda", ["pytorch 1.11.* cuda112*"], "1.11"),
        ("conda", ["pytorch * cuda*", "libtorch >=2.5.1,<2.6.0a0"], "2.5"),
        ("conda", ["pytorch=1.12=cpu*"], "1.12"),
        ("conda", ["pytorch 1.12.1"], "1.12"),
        ("conda", ["pytorch 1.12.*|1.13.*"], None),
        ("conda", ["pytorch-cuda 1.12.*", "pytorch"], None),
    ],
)
def test_pins(format, requires, only):
    assert pin(format, *requires).only == only


@pytest.mark.parametrize(
    ("requires", "tag", "admits"),
    [
        ([], "cp310-cp310", True),
        (["NumPy>=1.21"], "cp310-cp310", True),
        (["numpy==2.0.7"], "cp310-cp310", True),
        (["numpy<2; extra == 'old'"], "cp310-cp310", True),
        (["numpy-financial<2"], "cp310-cp310", True),
        (["numpy<2; python_version < '3.12'"], "cp39-abi3", True),
        (["numpy<2; python_version < '3.12'"], "cp310-cp310", False),
        (["numpy", "numpy (<2.0)"], "py3-none", False),
        (["numpy~=1.24"], "cp310-cp310", False),
        (["numpy"], "cp38-cp38", False),
    ],
)
def test_a_wheels_limit_on_numpy(requires, tag, admits):
    core = "".join(f"Requires-Dist: {line}\n" for line in requires).encode()
    metadata = Metadata(FormatName.WHEEL, "ext", "1", core, None, None, (), (f"{tag}-linux_x86_64",))
    assert pins.admit_numpy_2(metadata) is admits


@pytest.mark.parametrize(
    ("index", "admits"),
    [
        ({"depends": ["numpy"]}, True),
        ({"depends": ["numpy >=1.23,<3", "python >=3.10,<3.11.0a0"]}, True),
        ({"depends": ["numpy >=1.23.5,<2.0a0"]}, False),
        ({"depends": ["numpy 1.26.* py311*"]}, False),
        ({"depends": ["numpy"], "constrains": ["numpy<2"]}, False),
        ({"depends": ["numpy", "python >=3.8,<3.9.0a0"]}, False),
    ],
)
def test_a_conda_packages_limit_on_numpy(index, admits):
    assert pins.admit_numpy_2(Metadata(FormatName.CONDA, "ext", "1", b"", index, None, ())) is admits


def test_any_text_is_a_label_or_a_requirement_without_a_traceback():
    chance = random.Random(7)
    parts = ["cu", "torch", "pt", "pytorch ", "==", ">=", "~=", "2.", "11", "*", "+", "|", ",", ";", "\u0663"]
    for _ in range(300):
        text = "".join(chance.choice(chance.choice((parts, parts, string.printable))) for _ in range(6))
        assert all(re.fullmatch(r"\d\.\d+", release) for release in label.parse(text).releases)
        for format, name in (("wheel", "torch"), ("conda", "pytorch")):
            assert isinstance(pin(format, name + text).releases, tuple)
        for index in (None, {"depends": [f"numpy {text}"]}):
            core = f"Requires-Dist: numpy{text}\nRequires-Python: {text}".encode()
            assert pins.admit_numpy_2(Metadata(FormatName.WHEEL, "ext", "1", core, index, None, ())) in (
                True,
                False,
            )


@pytest.mark.parametrize(
    ("symbols", "abi"),
    [
        ({"_ZN3c105ErrorC2ENS_14SourceLocationESs"}, False),
        ({"_ZNK5torch8autograd4Node4nameB5cxx11Ev"}, True),
        ({"_ZN5torch3jit11parseSchemaERKSs", "_ZNSt7__cxx1112basic_stringIcE6appendEPKc"}, False),
        ({"_ZN2at11computeSsimEv", "Ssl_init"}, None),
    ],
)
def test_the_abi_in_symbols(symbols, abi):
    assert mangling.cxx11_abi(frozenset(symbols), frozenset()) is abi


@pytest.mark.parametrize(
    ("versions", "oldest"),
    [
        ([], "2.17"),
        (["GLIBC_2.14", "GLIBCXX_3.4.19", "CXXABI_1.3.7", "GCC_4.8.0"], "2.17"),
        (["GLIBC_2.18"], "2.24"),
        (["GLIBCXX_3.4.21"], "2.24"),
        (["CXXABI_1.3.11"], "2.27"),
        (["GLIBC_2.28"], "2.28"),
        (["GLIBCXX_3.4.26"], "2.31"),
        (["GLIBC_2.32"], "2.34"),
        (["GLIBC_2.43"], "2.43"),
    ],
)
def test_the_oldest_tag(versions, oldest):
    bundled = {"libstdc++-1a2b3c4d.so.6": ("GLIBCXX_3.4.33",)}
    assert oldest_policy([Elf(versions={"libc.so.6": tuple(versions), **bundled})]) == oldest


def test_the_policies_are_auditwheels():
    policies = json.loads((resources.files("auditwheel") / "policy/manylinux-policy.json").read_text())
    seen = set()
    for policy in sorted(policies[1:], key=lambda policy: -policy["priority"]):
        glibc = policy["name"].removeprefix("manylinux_").replace("_", ".")
        for family in ("GLIBCXX", "CXXABI", "GCC"):
            for version in {f"{family}_{v}" for v in policy["symbol_versions"]["x86_64"][family]} - seen:
                seen.add(version)
                assert needed_glibcs(Elf(versions={"libstdc++.so.6": (version,)})) == {version: glibc}


def test_library_names():
    assert [
        names.cuda_major(n) for n in ("libcudart.d9bbffd7.so.10.2", "libcublas.so.12", "libcudnn.so.9")
    ] == [
        10,
        12,
        None,
    ]
    assert all(map(names.is_torch, ["libc10.so", "libtorch_cuda_cu.so", "libtorch_cpu-1a2b3c4d.so"]))
    assert not any(map(names.is_torch, ["libtorchaudio.so", "libtorch_scatter.so", "libc.so.6"]))
