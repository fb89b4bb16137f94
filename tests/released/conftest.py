import shutil
from pathlib import Path

import pytest


@pytest.fixture
def release():
    return "0.1.0"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch, release):
    """Work in a copy of what a release wrote."""
    folder = shutil.copytree(Path(__file__).with_name(release), tmp_path / "stored")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path / "cache"))
    return folder
