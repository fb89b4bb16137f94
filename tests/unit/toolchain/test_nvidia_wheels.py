import pytest

from torchkiln.toolchain import conda_specs, nvidia_wheels


@pytest.mark.parametrize(
    ("library", "cuda", "built_with", "requirement"),
    [
        ("libnvjpeg.so.13", 13, "13.0.1.86", "nvidia-nvjpeg>=13.0,<14"),
        ("libnppig.so.12", 12, "12.3.3.100", "nvidia-npp-cu12>=12.3,<13"),
        ("libnvjpeg.so.11", 11, None, "nvidia-nvjpeg-cu11>=11,<12"),
        ("libcufile.so.0", 12, "1.11.1.6", "nvidia-cufile-cu12>=1.11,<2"),
        ("libcufile.so.0", 12, None, "nvidia-cufile-cu12"),
        ("libcurand.so.10", 11, None, "nvidia-curand-cu11"),
        ("libnvrtc.so.11.2", 11, None, "nvidia-cuda-nvrtc-cu11"),
        ("libcufft.so.11", 12, None, "nvidia-cufft-cu12"),
        ("libnvjpeg.so.10", 10, None, None),
        ("libcudart.so.11.0", 11, None, None),
        ("libjpeg.so.8", 13, "3.1", None),
    ],
)
def test_the_wheel_that_holds_a_library(library, cuda, built_with, requirement):
    assert nvidia_wheels.requirement_for(library, cuda, built_with) == requirement


def test_a_requirement_suits_its_own_cuda_alone():
    lines = ["nvidia_nvjpeg_cu12>=12", "nvidia-nvjpeg", "nvidia-npp-cu11", "numpy"]
    assert [[line for line in lines if nvidia_wheels.suits(line, cuda)] for cuda in (11, 12, 13)] == [
        ["nvidia-npp-cu11"],
        ["nvidia_nvjpeg_cu12>=12"],
        ["nvidia-nvjpeg"],
    ]


def test_conda_has_its_own_names_for_them():
    assert conda_specs.from_requirements(["nvidia-nvjpeg-cu12>=12"], "3.11") == ["libnvjpeg >=12"]
    assert conda_specs.from_requirements(["nvidia-npp"], "3.11", headers=True) == ["libnpp-dev"]
