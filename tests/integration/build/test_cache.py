"""Never compile the same thing twice, and never hand out a stale artifact."""

import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

import torchkiln as package
from support.command import FOR_CPU, FOR_CU130, FOR_OLD_CPU, OLD_TORCH, torchkiln
from support.projects import tiny_project
from support.tools import conda_tool
from support.wheels import member, only_wheel, run_installed
from torchkiln.store import cache
from torchkiln.toolchain import conda

QUICK = (*FOR_CU130, "--no-test", "--cuda-arch", "8.0")
RECIPE = 'schema = 1\nname = "tiny"\n[source]\npath = "project"\n'
PATCH = """--- a/answer.h
+++ b/answer.h
@@ -1,3 +1,3 @@
 #ifndef ANSWER
-#define ANSWER 42
+#define ANSWER 43
 #endif
"""


def never_compiled(folder):
    """A project whose two sources no compiler cache has met."""
    project = tiny_project(folder)
    for name in ("module.cpp", "kernel.cu"):
        append(project / name, f"int unique_{name[:-3].strip('.')} = {time.time_ns() % 10**9};\n")
    return project


def append(path, text):
    path.write_text(path.read_text() + text)


def ccache_hits(done):
    return re.search(r"compiles: (\d+), of which (\d+)", done.stdout).groups()


def other_torchkiln(folder):
    shutil.copytree(Path(package.__file__).parent, folder / "code/torchkiln")
    guard = folder / "code/torchkiln/inject/guard.py"
    guard.write_text(guard.read_text().replace("Added by torchkiln", "Added by another torchkiln"))
    return {"PYTHONPATH": folder / "code"}


def other_toolkit(folder):
    return ("--cuda-home", conda.environment("other-nvcc", ["cuda-version=13.2", "cuda-nvcc-impl"]).path)


def with_patch(folder):
    (folder / "answer.patch").write_text(PATCH)
    append(folder / "recipe.toml", 'patches = ["answer.patch"]\n')


# Each makes one change, and returns more arguments or variables if it needs them.
CHANGES = {
    "source": lambda folder: append(folder / "project/kernel.cu", "__global__ void more() {}\n"),
    "header": lambda folder: (folder / "project/answer.h").write_text("#define ANSWER 43\n"),
    "python file": lambda folder: append(folder / "project/tiny/__init__.py", "more = 1\n"),
    "recipe": lambda folder: append(folder / "recipe.toml", '[build.env]\nCFLAGS = "-DANSWER=43"\n'),
    "patch": with_patch,
    "environment": lambda folder: ("--env", "NVCC_APPEND_FLAGS=-G"),
    "flags": lambda folder: ("--cuda-arch", "9.0"),
    "torchkiln": other_torchkiln,
}


def payload(wheel):
    """The code, without the record, which would differ even if the code were stale."""
    return member(wheel, ".so"), member(wheel, "tiny/__init__.py")


@pytest.mark.parametrize(
    "change",
    [*map(pytest.param, CHANGES.values()), pytest.param(other_toolkit, marks=pytest.mark.slow)],
    ids=[*CHANGES, "toolchain"],
)
def test_a_change_to_any_input_gives_new_code(tmp_path, change):
    tiny_project(tmp_path / "project")
    (tmp_path / "recipe.toml").write_text(RECIPE)
    torchkiln("build", "recipe.toml", *QUICK, cwd=tmp_path)
    before = payload(only_wheel(tmp_path / "dist"))
    more = change(tmp_path)
    arguments, variables = (more if isinstance(more, kind) else kind() for kind in (tuple, dict))
    torchkiln("build", "recipe.toml", *QUICK, *arguments, cwd=tmp_path, **variables)
    assert payload(only_wheel(tmp_path / "dist")) != before


def test_an_edit_that_only_one_arch_sees_gives_new_code(tmp_path):
    kernel = '#include "factor.cuh"\n__global__ void scale(float* x) { *x *= factor; }\n'
    header = "#if __CUDA_ARCH__ == 800\nconst int factor = {};\n#else\nconst int factor = 2;\n#endif\n"
    libraries = set()
    for factor in (3, 5):
        files = {"kernel.cu": kernel, "factor.cuh": header.format(factor)}
        project = tiny_project(tmp_path / "project", files=files)
        torchkiln("build", project, *QUICK, "--cuda-arch", "7.5 9.0", cwd=tmp_path)
        libraries.add(member(only_wheel(tmp_path / "dist"), ".so"))
    assert len(libraries) == 2


def test_another_torch_gives_new_code(tmp_path):
    prelude = "os.environ['CFLAGS'] = os.environ['CXXFLAGS'] = '-DANSWER=' + torch.__version__.split('.')[1]"
    project = tiny_project(tmp_path / "project", prelude=prelude)
    for selectors in (FOR_CPU, FOR_OLD_CPU):
        torchkiln("build", project, *selectors, "--no-test", cwd=tmp_path)
    for torch, cell, answer in (("1.12.1", OLD_TORCH, "12\n"), ("2.11.0", {}, "11\n")):
        (wheel,) = tmp_path.glob(f"dist/whl/cpu/*torch{torch[:-2]}-*.whl")
        code = "import tiny; print(tiny.answer())"
        assert run_installed(wheel, tmp_path / torch, code, **cell).stdout == answer


def test_gcc_and_nvcc_hit_ccache_from_another_folder(tmp_path):
    first = never_compiled(tmp_path / "first")
    assert ccache_hits(torchkiln("build", first, *QUICK, "--timings", cwd=tmp_path)) == ("2", "0")
    library = member(only_wheel(tmp_path / "dist"), ".so")
    second = shutil.copytree(first, tmp_path / "deeper/second")
    append(second / "tiny/__init__.py", "more = 1\n")
    assert ccache_hits(torchkiln("build", second, *QUICK, "--timings", cwd=tmp_path)) == ("2", "2")
    assert member(only_wheel(tmp_path / "dist"), ".so") == library


def test_a_damaged_toolchain_is_fetched_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHKILN_CACHE", str(tmp_path))
    ninja = conda.environment("ninja", ["ninja"]).path / "bin/ninja"
    sound = ninja.read_bytes()
    ninja.write_bytes(b"written through the hard link")
    cache.release(ninja.parent.parent)
    assert (conda.environment("ninja", ["ninja"]).path / "bin/ninja").read_bytes() == sound


@pytest.mark.slow
def test_a_remote_cache_that_never_answers_fails_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        remote = f"redis://user:hunter2@127.0.0.1:{silent.getsockname()[1]}"
        done = torchkiln(
            "build", never_compiled(tmp_path / "p"), *QUICK, cwd=tmp_path, TORCHKILN_CCACHE_REMOTE=remote
        )
    assert " built " in done.stdout
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.slow
def test_redis_shares_compiles_with_an_empty_compiler_cache(tmp_path):
    server = conda_tool("redis-server")
    remote = {"TORCHKILN_CCACHE_REMOTE": f"redis+unix:{tmp_path}/redis"}
    project = never_compiled(tmp_path / "project")
    with subprocess.Popen(
        [server, "--port", "0", "--unixsocket", "redis", "--save", ""], cwd=tmp_path
    ) as redis:
        try:
            for machine, hits in (("first", "0"), ("second", "2")):
                own = ("--env", f"CCACHE_DIR={tmp_path / machine}")
                done = torchkiln("build", project, *QUICK, *own, "--timings", cwd=tmp_path, **remote)
                assert ccache_hits(done) == ("2", hits)
        finally:
            redis.terminate()


def test_timings_name_the_heavy_header(tmp_path):
    project = never_compiled(tmp_path / "project")
    (project / "module.cpp").write_text("#include <torch/library.h>\n" + (project / "module.cpp").read_text())
    done = torchkiln("build", project, *FOR_CPU, "--no-test", "--timings", cwd=tmp_path)
    assert re.search(r"module.cpp: \d+% of its code comes from <torch/library.h>", done.stdout)


@pytest.mark.slow
def test_a_small_disk_holds_one_torch_at_a_time(tmp_path):
    own = tmp_path / "cache"
    flags = (*FOR_OLD_CPU, "--python", "3.9", "--prune-to", "1GB")
    torchkiln("build", tiny_project(tmp_path / "tiny"), *flags, cwd=tmp_path, TORCHKILN_CACHE=own)
    torches = [folder.name.split("-")[1] for folder in own.glob("entries/torch/*/")]
    shutil.rmtree(own)
    assert (len(list(tmp_path.glob("dist/whl/cpu/*.whl"))), torches) == (2, ["py3.10"])
