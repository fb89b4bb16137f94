"""A Dockerfile installs a repository with no GPU, and keeps no cache."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.command import REPOSITORY
from support.containers import IMAGE
from support.files import write_files
from support.repositories import environment, op
from support.users import PYTHON
from torchkiln import settings
from torchkiln.toolchain import layers

DOCKERFILE = """
FROM {image}
COPY . /
ENV HOME=/home/user PATH=/usr/bin:{scripts} PYTHONDONTWRITEBYTECODE=1 {network}
RUN PYTHONPATH={path} {python} -m torchkiln install /paper --interpreter /env --variant cpu --no-cache
RUN /env/bin/python -c 'import ops; print("answer", ops.answer())'
RUN echo "left [$(find /home /tmp -xdev -type f 2>/dev/null)]"
"""


@pytest.mark.slow
def test_an_image_gets_the_extension_and_no_cache(tmp_path, image):
    """The image borrows Python, torch and torchkiln from this machine, and fetches its own compilers."""
    op(tmp_path / "context/paper/ops", "ops")
    environment(tmp_path / "context/env")
    text = DOCKERFILE.format(
        image=IMAGE,
        network=" ".join(f'{name}="{value}"' for name, value in settings.network_environment().items()),
        scripts=sysconfig.get_path("scripts"),
        path=f"{REPOSITORY}/src:{sysconfig.get_path('platlib')}",
        python=layers.python(PYTHON).executable,
    )
    borrowed = {settings.cache_dir(), REPOSITORY, Path(sys.prefix), Path("/etc/ssl/certs").resolve()}
    options = [f"--volume={folder}:{folder}:ro" for folder in borrowed]
    build = [image.engine, "build", "--network=host", "--layers=false", "--tag=torchkiln-paper", *options]
    try:
        folder = write_files(tmp_path / "context", {"Dockerfile": text})
        done = subprocess.run([*build, folder], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    finally:
        subprocess.run([image.engine, "rmi", "torchkiln-paper"], capture_output=True)
    assert "answer 42" in done.stdout and "\nleft []" in done.stdout, done.stdout[-900:]
