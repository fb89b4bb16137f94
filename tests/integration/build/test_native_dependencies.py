"""Projects that use libraries from conda-forge and from NVIDIA's wheels."""

import json
import re
import subprocess
import zipfile

import pytest

from support.command import FOR_CPU, FOR_CU130, torchkiln
from support.containers import IMAGE
from support.projects import MODULE, plain_project
from support.torch_index import environment_with_real_torch
from torchkiln.archives.unpack import unpack
from torchkiln.toolchain import tools

JPEG_AND_EIGEN = """
#include <cstdio>
#include <Eigen/Dense>
#include <jpeglib.h>
static long computed() {
    jpeg_error_mgr errors;
    jpeg_compress_struct image;
    image.err = jpeg_std_error(&errors);
    jpeg_create_compress(&image);
    image.in_color_space = JCS_RGB;
    image.input_components = 3;
    jpeg_set_defaults(&image);
    Eigen::Matrix2d matrix;
    matrix << 4, 1, 2, 4;
    return image.num_components * long(matrix.determinant());
}
#define ANSWER computed()
"""
NVJPEG = """
#include <nvjpeg.h>
static long major_version() { int value = 0; nvjpegGetProperty(MAJOR_VERSION, &value); return value; }
#define ANSWER major_version()
"""
WITH_NVJPEG = """
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
from setuptools import setup
setup(
    name="tiny", version="1.0", packages=["tiny"], install_requires={requires},
    ext_modules=[CUDAExtension("tiny_native", ["module.cpp", "kernel.cu"], libraries=["nvjpeg"])],
    cmdclass={{"build_ext": BuildExtension}},
)
"""


@pytest.fixture(params=["native", "cibuildwheel"])
def builder(request):
    if request.param == "cibuildwheel":
        request.getfixturevalue("image")
    return ("--builder", request.param)


def project_with(folder, build, answer, files, prelude=""):
    """Its import, and so its smoke test, fails unless it computes `answer`."""
    checked = {
        "recipe.toml": f'name = "tiny"\n[build]\n{build}\n',
        "tiny/__init__.py": f"from tiny_native import answer\nassert answer() == {answer}\n",
    }
    return plain_project(folder / "tiny", prelude=prelude, files=checked | files)


def jpeg_project(folder):
    build = 'conda-requires = ["libjpeg-turbo", "Eigen>=3"]'
    return project_with(folder, build, 42, {"answer.h": JPEG_AND_EIGEN}, 'options["libraries"] = ["jpeg"]')


def built(project, *options):
    torchkiln("build", project, *options, cwd=project.parent, TORCHKILN_IMAGE=IMAGE)
    (file,) = project.parent.glob("dist/whl/*/*.whl")
    with zipfile.ZipFile(file) as wheel:
        return file, {
            re.sub(r"^tiny-.*\.dist-info/", "", name): wheel.read(name) for name in wheel.namelist()
        }


def as_a_user(folder, wheel, library, *requirements):
    """The answer in a new environment, and the file that the library was loaded from."""
    python = environment_with_real_torch(folder, "2.11.0+cu130")
    # A link into the cache, which the install must not write through.
    (shared := folder / "lib/python3.11/site-packages/nvidia").rename(shared.with_name("torchs-nvidia"))
    subprocess.run(["cp", "-rs", f"{shared.with_name('torchs-nvidia').resolve()}/.", shared], check=True)
    install = [
        tools.uv(),
        "pip",
        "install",
        "--python",
        python,
        "--no-deps",
        "--no-cache",
        wheel,
        *requirements,
    ]
    subprocess.run(install, check=True, capture_output=True)
    mapped = f"{{line.split()[-1] for line in open('/proc/self/maps') if '/{library}' in line}}"
    script = f"import tiny; print(tiny.answer(), *{mapped})"
    answer, loaded = subprocess.check_output([python, "-c", script], text=True).split()
    return int(answer), loaded.removeprefix(f"{folder}/lib/python3.11/site-packages/")


@pytest.mark.slow
def test_a_wheel_bundles_libjpeg_with_its_licence_and_eigens(tmp_path, builder):
    wheel, files = built(jpeg_project(tmp_path), *FOR_CPU, *builder)
    (bundled,) = (name for name in files if name.startswith("tiny.libs/"))
    assert as_a_user(tmp_path / "env", wheel, "libjpeg") == (42, bundled)
    assert any(
        b"Independent JPEG Group" in text for name, text in files.items() if "licenses/libjpeg-turbo/" in name
    )
    assert b"MPL" in files["licenses/eigen/ORIGIN.txt"]
    record = json.loads(files["torchkiln.json"])
    assert record["builder"] == builder[1] and "conda-forge::eigen" in record["requires"]
    assert any("bundles libjpeg.so" in line for line in record["adjustments"])
    assert not [name for name, content in files.items() if b"conda-requires-" in content]


@pytest.mark.slow
def test_nvjpeg_becomes_a_requirement_and_is_never_bundled(tmp_path, builder):
    files = {"answer.h": NVJPEG, "setup.py": WITH_NVJPEG.format(requires=[])}
    project = project_with(tmp_path, '[build.cuda]\nconda-requires = "libnvjpeg-dev"', 13, files)
    wheel, files = built(project, *FOR_CU130, "--cuda-arch", "9.0", *builder)
    assert not [name for name in files if "nvjpeg" in name and ".so" in name]
    (required,) = re.findall(r"Requires-Dist: (nvidia.*)", files["METADATA"].decode())
    assert required == "nvidia-nvjpeg>=13.0,<14"
    assert as_a_user(tmp_path / "env", wheel, "libnvjpeg", required) == (
        13,
        "nvidia/cu13/lib/libnvjpeg.so.13",
    )


@pytest.mark.slow
def test_a_projects_own_nvidia_requirement_reaches_the_compile_the_audit_and_the_test(tmp_path):
    setup = WITH_NVJPEG.format(requires=["nvidia-nvjpeg>=13,<14"])
    project = project_with(tmp_path, "", 13, {"answer.h": NVJPEG, "setup.py": setup})
    done = torchkiln("build", project, *FOR_CU130, "--cuda-arch", "9.0", cwd=tmp_path)
    assert "tests passed:  level import" in done.stdout and "unresolved-symbol" not in done.stdout
    assert "so it requires" not in done.stdout


@pytest.mark.slow
def test_a_conda_package_depends_on_libjpeg(tmp_path):
    cell = ("--format", "conda", "--variant", "cpu", "--torch", "1.12", "--python", "3.10")
    torchkiln("build", jpeg_project(tmp_path), *cell, cwd=tmp_path)
    unpack(next(tmp_path.glob("dist/conda/*/*.conda")), tmp_path / "package")
    depends = json.loads((tmp_path / "package/info/index.json").read_bytes())["depends"]
    assert [line for line in depends if line.startswith("libjpeg-turbo >=")]
    assert not list(tmp_path.glob("package/**/libjpeg*"))


@pytest.mark.slow
def test_cmake_and_pkg_config_find_the_packages(tmp_path):
    prelude = """
import subprocess
subprocess.run(["cmake", "-B", "build/cmake"], check=True)
options["extra_link_args"] = subprocess.check_output(["pkg-config", "--libs", "libjpeg"], text=True).split()
"""
    lists = "cmake_minimum_required(VERSION 3.20)\nproject(a C)\nfind_package(JPEG REQUIRED)"
    build = 'conda-requires = ["libjpeg-turbo", "eigen", "pkg-config"]'
    project = project_with(
        tmp_path, build, 42, {"answer.h": JPEG_AND_EIGEN, "CMakeLists.txt": lists}, prelude
    )
    _, files = built(project, *FOR_CPU)
    assert [name for name in files if name.startswith("tiny.libs/libjpeg")]
    assert not [name for name in files if "pkg-config" in name]


@pytest.mark.slow
def test_config_settings_reach_the_back_end(tmp_path, builder):
    settings = 'config-settings = {"--build-option" = ["build_ext", "--define=FROM_SETTINGS"]}'
    project = project_with(
        tmp_path, settings, 7, {"answer.h": "#ifdef FROM_SETTINGS\n#define ANSWER 7\n#endif\n"}
    )
    _, files = built(project, *FOR_CPU, *builder)
    assert json.loads(files["torchkiln.json"])["flags"] == {"config-settings.--build-option": "****"}


def test_a_missing_header_names_its_package(tmp_path):
    project = plain_project(tmp_path / "tiny", files={"module.cpp": "#include <Eigen/Dense>\n" + MODULE})
    done = torchkiln("build", project, *FOR_CPU, cwd=tmp_path, status=1)
    assert 'add "eigen" to `conda-requires` under [tool.torchkiln.build]' in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["libjpeg-turbbo", "eigen >=999", "eigen >>3"])
def test_a_package_that_conda_forge_lacks_is_named(tmp_path, spec):
    project = project_with(tmp_path, f'conda-requires = "{spec}"', 42, {})
    done = torchkiln("build", project, *FOR_CPU, cwd=tmp_path, status=3)
    assert spec in done.stderr and "conda-requires" in done.stderr
