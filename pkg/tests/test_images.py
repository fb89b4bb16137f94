"""Choosing and loading device images."""

import json

import pytest
import torch
from diffadam import _images
from diffadam._library import MANIFEST

FILES = ["sm_37.cubin", "sm_80.cubin", "sm_86.cubin", "sm_100a.cubin", "compute_70.ptx", "compute_86.ptx"]


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((3, 5), "None"),
        ((3, 7), "cubin sm_37"),
        ((6, 1), "None"),
        ((7, 5), "ptx compute_70 (JIT)"),
        ((8, 0), "cubin sm_80"),
        ((8, 9), "cubin sm_86"),
        ((9, 0), "ptx compute_86 (JIT)"),
        ((10, 0), "cubin sm_100a"),
        ((10, 3), "ptx compute_86 (JIT)"),
    ],
)
def test_best_image(capability, expected):
    assert str(_images.best_image(FILES, capability)) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [(None, "found 0"), ({"images": []}, "no device images"), ({"layout": "v0"}, "argument layout v0")],
)
def test_an_artifact_that_cannot_stand_in_is_refused(tmp_path, changes, message):
    if changes:
        folder = tmp_path / "site-packages" / "diffadam" / "lib"
        folder.mkdir(parents=True)
        (folder / "build.json").write_text(json.dumps({**MANIFEST, "images": FILES, **changes}))
    with pytest.raises(RuntimeError, match=message):
        _images.images_below(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "archs"), [("cpu", []), ("cu92", ["2.0"])])
def test_no_fitting_image_names_the_gpu_the_archs_and_the_wheel(tmp_path, variant, archs):
    manifest = {**MANIFEST, "variant": variant, "archs": archs, "images": ["sm_20.cubin"] * len(archs)}
    with pytest.raises(RuntimeError) as caught:
        _images.ImageSet(tmp_path, manifest).handle(0)
    assert torch.cuda.get_device_name(0) in str(caught.value)
    assert f"on board: {archs[0] if archs else 'none'}" in str(caught.value)
    assert f'install "diffadam=={MANIFEST["version"]}+cu' in str(caught.value)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            ".version 6.5\n.target sm_50\n.address_size 64\n.entry diffadam_count_v0() { ret; }",
            "argument layout",
        ),
        (".version 99.9\n.target sm_50\n.address_size 64\n", "could not load.*driver for CUDA"),
    ],
    ids=["another layout", "newer than the driver"],
)
def test_the_library_refuses_an_image_that_it_cannot_run(tmp_path, text, message):
    (tmp_path / "compute_50.ptx").write_text(text)
    with pytest.raises(RuntimeError, match=message):
        _images.ImageSet(tmp_path, {**MANIFEST, "images": ["compute_50.ptx"]}).handle(0)
