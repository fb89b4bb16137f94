"""A mock of PyTorch's index, and the variants table with rows taken out."""

import copy
import functools
import hashlib
import re
import zipfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pip

from support import artifacts as tiny
from support.cells import cell_of
from support.files import write_files
from support.servers import QuietHandler, flaky, running
from torchkiln.model import table
from torchkiln.toolchain import layers, torch
from torchkiln.toolchain.activation import link_all


def publish_torch(root, version, python="3.11", files=None, *, folder=None, requires=("typing-extensions",)):
    """A wheel, and its link on the page of `folder`: by default its variant's, as on download.pytorch.org."""
    abi = "cp" + python.replace(".", "")
    tag = f"{abi.rstrip('t')}-{abi}-linux_x86_64"
    if folder is None:
        folder = "nightly/" * ("dev" in version) + version.partition("+")[2]
    wheel = root / folder / f"torch-{version}-{tag}.whl"
    (wheel.parent / "torch").mkdir(parents=True, exist_ok=True)
    info = f"torch-{version}.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in (files or {}).items():
            archive.write(content, name) if isinstance(content, Path) else archive.writestr(name, content)
        lines = ["Metadata-Version: 2.1", "Name: torch", f"Version: {version}"]
        archive.writestr(
            f"{info}/METADATA", "\n".join([*lines, *(f"Requires-Dist: {one}" for one in requires), ""])
        )
        archive.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
        archive.writestr(f"{info}/RECORD", "")
    return link(wheel)


_TAG = "cp38-abi3-linux_x86_64"
# As on PyPI: a version, what it requires, and its variants, of which PyPI has the first.
_COMPANIONS = {
    "torchvision": [
        ("0.23.0", "torch==2.8.0", "cu128 cpu"),
        ("0.24.0", "torch==2.9.0", "cu128 cpu"),
        ("0.24.1", "torch==2.9.1", "cu128 cpu"),
        ("0.26.0", "torch==2.11.0", "cu130 cu128 cpu"),
        ("0.29.1", "torch>=2.14.0", "cu130 cu132 cpu"),
        ("0.29.2", "torch>=2.14.0", "cu132 cpu"),
    ],
    "torchaudio": [
        ("2.8.0", "torch==2.8.0", "cu128 cpu"),
        ("2.9.0", "torch==2.9.0", "cu128 cpu"),
        ("2.9.1", "torch==2.9.1", "cu128 cpu"),
        ("2.11.0", None, "cu130 cu128 cpu"),
        ("2.11.1", "torch>=2.11", "cu132 cpu"),
    ],
}


def publish_companions(pypi, root):
    """Put torchvision and torchaudio on both indexes, and on PyPI a timm that requires them.

    Each `__version__` names its variant.
    """
    tiny.write_wheel(
        pypi / "timm", "timm", "1", {"timm.py": ""}, [f"Requires-Dist: {one}" for one in _COMPANIONS]
    )
    for name, releases in _COMPANIONS.items():
        (pypi / name).mkdir(parents=True)
        for version, needs, variants in releases:
            tag = "py3-none-linux_x86_64" if version == releases[-1][0] else _TAG
            requires = [f"Requires-Dist: {needs}"] if needs else []
            for variant in variants.split():
                files = {f"{name}.py": f"__version__ = '{version}+{variant}'"}
                (root / variant).mkdir(parents=True, exist_ok=True)
                link(tiny.write_wheel(root / variant, name, f"{version}+{variant}", files, requires, tag=tag))
                if variants.startswith(variant):
                    tiny.write_wheel(pypi / name, name, version, files, requires, tag=tag)


@contextmanager
def like_pytorchs(folder):
    """Serve a folder whose whl/ behaves as PyTorch's index does, by test-infra's `manage_v2.py`.

    Its files are linked on a second host, which is `server.files`. A page that it lacks is forbidden, and
    each variant also lists an old certifi.
    """
    for variant in (page.parent for page in folder.glob("whl/**/torch")):
        link(tiny.write_wheel(variant, "certifi", "2022.12.7", {"certifi.py": "YEAR = 2022"}))

    class Pages(QuietHandler):
        def do_GET(self):
            path = Path(self.translate_path(self.path))
            if not self.path.startswith("/whl/") or path.is_file():
                return super().do_GET()
            if not (path / "index.html").is_file():
                return self.send_error(403)
            parent = f"{files.url}/{path.parent.relative_to(folder)}"
            page = (path / "index.html").read_text().replace('href="..', f'href="{parent}').encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            return self.wfile.write(page)

    with flaky(folder) as files, running(functools.partial(Pages, directory=str(folder))) as server:
        server.files, server.index = files, f"{server.url}/whl"
        yield server


def link(wheel):
    """List a wheel on its project's page, which lies beside it."""
    with wheel.open("rb") as file:
        digest = (
            "" if "nightly" in wheel.parts else f"#sha256={hashlib.file_digest(file, 'sha256').hexdigest()}"
        )
    page = wheel.parent / wheel.name.partition("-")[0].replace("_", "-") / "index.html"
    page.parent.mkdir(exist_ok=True)
    with page.open("a") as text:
        text.write(f'<a href="../{quote(wheel.name)}{digest}">{wheel.name}</a><br/>\n')
    return wheel


def publish_nightly(root, version):
    """A nightly, with the triton that only its own index has."""
    folder = root / "nightly" / version.partition("+")[2]
    link(tiny.write_wheel(folder, "triton", "3.9.0+git1a2b3c4d", {"triton.py": "NIGHTLY = True"}, tag=_TAG))
    for minor in range(11, 16):
        tag = f"cp3{minor}-cp3{minor}-linux_x86_64"
        link(tiny.torch_wheel(folder, version, requires=["triton==3.9.0+git1a2b3c4d"], tag=tag))


def version_py(version, cuda):
    return {"torch/version.py": f"__version__ = {version!r}\ncuda = {cuda!r}\n"}


@contextmanager
def table_without(**rows):
    """As in `table_without(torch="2.13", cuda="cu132")`."""

    def forget():
        for function in (table.builds, table.every_build, table.cuda_releases, table.pythons):
            function.cache_clear()

    whole = copy.deepcopy(table.data())
    for section, row in rows.items():
        del table.data()[section][row]
    forget()
    try:
        yield
    finally:
        table.data().update(whole)
        forget()


def real_torch():
    """The site-packages of torch 2.11.0+cu130 for Python 3.11."""
    return torch.fetch(
        torch.choose(cell_of("tests", "2.11.0", "cu130", "3.11").torch, "3.11", sibling=False)
    ).site_packages


def renamed_version_py(version):
    return (real_torch() / "torch/version.py").read_text().replace("2.11.0+cu130", version)


def publish_real_torch(root, version):
    """All of the real torch, under another version."""
    site = real_torch()
    paths = (path for top in ("torch", "torchgen", "functorch") for path in site.glob(f"{top}/**/*"))
    files = {str(path.relative_to(site)): path for path in paths if path.is_file() and path.suffix != ".pyc"}
    requires = re.findall(
        r"^Requires-Dist: (.*)", next(site.glob("torch-*/METADATA")).read_text(), re.MULTILINE
    )
    return publish_torch(
        root, version, files=files | {"torch/version.py": renamed_version_py(version)}, requires=requires
    )


def environment_with_real_torch(folder, version):
    """The python of a new environment with pip, and links to the real torch under another version."""
    python = layers.new_environment(layers.python("3.11"), folder)
    real, site = real_torch(), folder / "lib/python3.11/site-packages"
    link_all(
        site,
        [Path(pip.__file__).parent, *(one for one in real.iterdir() if not re.match("torch($|-)", one.name))],
    )
    link_all(
        site / "torch", (one for one in real.glob("torch/*") if one.name not in ("version.py", "__pycache__"))
    )
    metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
    write_files(
        site,
        {"torch/version.py": renamed_version_py(version), f"torch-{version}.dist-info/METADATA": metadata},
    )
    return python
