import os
from pathlib import Path

import diffadam
import pytest
import torch
from diffadam import _images

ON_REQUEST = ("large", "multi_gpu")
ARTIFACT = os.environ.get("TORCHKILN_ARTIFACT")


def pytest_configure():
    # On a busy machine OpenMP's spinning makes small tests a hundred times slower.
    # test_cpu.py shows that more threads give the same bits.
    torch.set_num_threads(1)
    if ARTIFACT:
        try:
            _images.active = _images.images_below(Path(ARTIFACT))
        except RuntimeError as error:
            raise pytest.UsageError(f"TORCHKILN_ARTIFACT: {error}") from None


def pytest_collection_modifyitems(config, items):
    unasked = [name for name in ON_REQUEST if name not in config.option.markexpr]
    dropped = [item for item in items if any(map(item.get_closest_marker, unasked))]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("torch sees no CUDA GPU")
        if diffadam.build_info()["variant"] == "cpu" and not ARTIFACT:
            pytest.skip("this is a cpu build of diffadam")


@pytest.fixture(scope="session", autouse=True)
def _record_image(record_testsuite_property):
    yield
    loaded = sorted(set(map(str, _images.active.loaded.values())))
    if loaded:
        record_testsuite_property("image", ", ".join(loaded))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
