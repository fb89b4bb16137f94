"""Which engine and image a build gets. The engines here are scripts that record what they are asked."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from torchkiln.build.backends.cibuildwheel import mounts
from torchkiln.errors import BadInput, Unavailable
from torchkiln.toolchain.container import images


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHKILN_REGISTRIES_ONLY", "1")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.delenv("TORCHKILN_IMAGE", raising=False)

    def install(name, holds=(), architecture="amd64"):
        facts = json.dumps([{"Id": f"sha256:{name}", "Os": "linux", "Architecture": architecture}])
        found = "".join(
            f"[ \"$*\" = 'image inspect {image}' ] && echo '{facts}' && exit\n" for image in holds
        )
        (tmp_path / name).write_text(
            f'#!/bin/sh\necho "$*" >>{tmp_path}/{name}.asked\n{found}echo no such image >&2; exit 1\n'
        )
        (tmp_path / name).chmod(0o755)
        return tmp_path / f"{name}.asked"

    images._obtain.cache_clear()
    yield install
    images._obtain.cache_clear()


def pulls(asked):
    return [line.split()[-1] for line in asked.read_text().splitlines() if line.startswith("pull")]


@pytest.mark.parametrize(("glibc", "name"), [("2.17", "manylinux2014"), ("2.28", "manylinux_2_28")])
def test_the_default_is_pypas_image_for_the_cells_glibc(install, glibc, name):
    install("podman", [images.manylinux("2.17"), images.manylinux("2.28")])
    assert images.choose(glibc, retry=False).name.startswith(f"quay.io/pypa/{name}_x86_64@sha256:")


def test_a_named_image_beats_the_local_one_which_beats_pypas(install, monkeypatch):
    install("podman", [images.manylinux("2.17")])
    install("docker", [images.LOCAL, "mine"])
    chosen = images.choose("2.17", retry=False)
    assert (chosen.engine, chosen.name, chosen.id) == ("docker", images.LOCAL, "docker")
    monkeypatch.setenv("TORCHKILN_IMAGE", " mine\r\n")
    assert images.choose("2.17", retry=False).name == "mine"


def test_registries_only_pulls_nothing_but_a_named_image(install, monkeypatch):
    asked = install("podman")
    with pytest.raises(Unavailable, match="forbids a pull"):
        images.choose("2.17", retry=True)
    assert {line.split()[0] for line in asked.read_text().splitlines()} == {"image"}
    monkeypatch.setenv("TORCHKILN_IMAGE", "mine")
    with pytest.raises(Unavailable, match="cannot pull mine"):
        images.choose("2.17", retry=True)
    assert pulls(asked) == ["mine"]


def test_a_failed_pull_is_repeated_only_on_demand(install, monkeypatch):
    monkeypatch.delenv("TORCHKILN_REGISTRIES_ONLY")
    asked = install("podman")
    for retry, count in ((False, 1), (False, 1), (True, 2)):
        images._obtain.cache_clear()
        with pytest.raises(Unavailable):
            images.choose("2.28", retry=retry)
        assert pulls(asked) == [images.manylinux("2.28")] * count


def test_a_process_asks_once_for_cells_of_one_glibc(install):
    asked = install("podman", [images.LOCAL])
    for _ in range(5):
        images.choose("2.17", retry=False)
    assert asked.read_text().splitlines() == [f"image inspect {images.LOCAL}"]


def test_an_image_for_another_processor_is_refused(install):
    install("podman", [images.LOCAL], architecture="arm64")
    with pytest.raises(Unavailable, match="linux/arm64"):
        images.choose("2.17", retry=False)


@pytest.mark.parametrize(
    "name",
    ["mine", "nvidia/cuda:10.2-devel-centos7", "Host.example:5000/a_b/c--d:V1", "a/b:1@sha256:" + "0" * 64],
)
def test_names_of_images_pass(name):
    assert images.checked(name, "--name") == name


@pytest.mark.parametrize(
    "name", ["--all", "two words", "Mine", "https://me:hunter2@host/a", "me:hunter2@host/a"]
)
def test_other_text_is_refused_and_not_repeated(name):
    with pytest.raises(BadInput) as caught:
        images.checked(name, "TORCHKILN_IMAGE")
    assert name not in f"{caught.value.message} {caught.value.fix}"


@pytest.mark.parametrize("value", ["{}", "-I{}", "-O2 -L{} -lm", "/missing:{}", "-DROOT={}", "a;{}"])
def test_a_path_in_a_variable_is_mounted(tmp_path, value):
    assert mounts.host_paths([value.format(tmp_path)]) == [tmp_path]


def test_the_images_own_folders_are_never_covered():
    assert not mounts.host_paths(["/", "/tmp", "/usr/include", "/usr/local", "/etc/passwd", "//usr/lib"])


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("/.:-I usr\0é", max_size=30) | st.text(max_size=30))
def test_any_value_gives_only_paths_that_exist(value):
    assert all(Path(path).exists() for path in mounts.host_paths([value]))
