"""Using every core, and no more memory than there is."""

import os
import re
import subprocess
import uuid
import zipfile
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from support.command import FOR_OLD_CPU, torchkiln
from support.files import write_files
from support.projects import KERNEL, MODULE
from support.toolchains import toolchain_for
from torchkiln.inject import costs, reports
from torchkiln.inject.config import Project

SETUP = """
import os, subprocess
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The first compile waits for a second one to start, and says if none did.
with open("waits", "w") as file:
    file.write(f'''#!/bin/sh
    case " $* " in *" -c "*)
      touch {{os.getcwd()}}/started-$$
      for turn in $(seq {patience}); do [ $(ls {{os.getcwd()}} | grep -c ^started-) = 1 ] && sleep 0.1; done
      ls {{os.getcwd()}} | grep -c ^started- >> {{os.getcwd()}}/seen
    esac
    exec {{os.environ["CXX"]}} "$@"
    ''')
os.chmod("waits", 0o755)
os.environ["CC"] = os.environ["CXX"] = os.path.abspath("waits")

class Build(build_ext):
    def run(self):
        super().run()
        with open(os.path.join(self.build_lib, "workers.txt"), "w") as file:
            file.write(min(open("seen").read().split()))
{more}
setup(name="twins", version="1.0", cmdclass={{"build_ext": Build}}, ext_modules=[
    Extension(
        name, ["module.cpp"], define_macros=[("NAME", name), ("PyInit_tiny_native", f"PyInit_{{name}}")],
        **more,
    )
    for name, more in {extensions}
])
"""
WRITES_A_HEADER = """
    def build_extension(self, extension):
        with open("answer.h", "w") as file:
            file.write(f'const char* volatile said = "written for {extension.name}";\\n#define ANSWER *said')
        super().build_extension(extension)
"""
WRAPS_THE_COMPILER = """
    def build_extensions(self):
        usual, seen = self.compiler._compile, []
        def counting(obj, src, ext, cc_args, *more):
            seen.append(src)
            usual(obj, src, ext, [*cc_args, f"-DNAME=number{len(seen)}"], *more)
        self.compiler._compile = counting
        super().build_extensions()
"""
PATCHES_SUBPROCESS = """
seen = []
def counting(self, words, *more, start=subprocess.Popen.__init__, **options):
    seen.extend(word for word in words if word == "-c")
    start(self, [*words, f"-DNAME=number{len(seen)}"], *more, **options)
subprocess.Popen.__init__ = counting
"""
WRITES_AT_THE_LINK = """
    def get_libraries(self, extension):
        with open("late.h", "w") as file:
            file.write(f"#undef NAME\\n#define NAME after_{extension.name}")
        return super().get_libraries(extension)
"""
NAMED_LIKE_A_LIBRARY = f"""
scope = {{"__name__": "packaging.own", "Build": Build}}
exec(compile({"class Build(Build):" + WRITES_A_HEADER!r}, os.path.abspath("own.py"), "exec"), scope)
Build = scope["Build"]
"""
LISTS_ITS_FILES = """
    def build_extensions(self):
        import glob
        super().build_extensions()
        with open(os.path.join(self.build_lib, "left.txt"), "w") as file:
            found = glob.glob("build/temp*/**/*.*", recursive=True)
            file.write(" ".join(sorted(os.path.relpath(name, self.build_temp) for name in found)))
"""
ANSWER = (
    '#define S(x) #x\n#define T(x) S(x)\nconst char* volatile said = "I am " T(NAME);\n#define ANSWER *said\n'
)


def build(folder, *, more="", extensions=(("one", {}), ("two", {})), patience=0, status=0, requires=()):
    setup = SETUP.format(more=more, extensions=extensions, patience=patience)
    project = write_files(folder / "twins", {"setup.py": setup, "module.cpp": MODULE, "answer.h": ANSWER})
    write_files(project, {"pyproject.toml": f"[build-system]\nrequires = {['setuptools', *requires]}\n"})
    words = ("build", project, *FOR_OLD_CPU, "--dist", folder / "dist", "--no-test")
    done = torchkiln(*words, status=status, MAX_JOBS="2")
    if status:
        return done.stderr
    with zipfile.ZipFile(next(folder.glob("dist/whl/*/*.whl"))) as wheel:
        return {name.partition(".")[0]: wheel.read(name) for name in wheel.namelist()}


@pytest.mark.parametrize("requires", [[], ["cython"]], ids=["plain", "setuptools goes through Cython"])
def test_extensions_that_share_a_source_compile_together_and_each_gets_its_own_object(tmp_path, requires):
    files = build(tmp_path, patience=300, requires=requires)
    assert files["workers"] == b"2"
    assert b"I am one" in files["one"] and b"I am two" not in files["one"]
    assert b"I am two" in files["two"] and b"I am one" not in files["two"]


@pytest.mark.parametrize(
    ("flags", "left"), [(["-MMD"], b"module.d module.o"), (["--coverage"], b"module.gcno module.o")], ids=str
)
def test_the_build_folder_ends_as_after_compiles_in_turn(tmp_path, flags, left):
    extensions = [(name, {"extra_compile_args": flags, "extra_link_args": flags}) for name in ("one", "two")]
    assert build(tmp_path, more=LISTS_ITS_FILES, extensions=extensions)["left"] == left


@pytest.mark.parametrize(
    "more",
    ["import cProfile; cProfile.Profile().enable()", "import signal as s; s.signal(s.SIGCHLD, s.SIG_IGN)"],
)
def test_a_script_that_is_profiled_or_ignores_its_children_builds(tmp_path, more):
    assert b"I am two" in build(tmp_path, more=more)["two"]


@pytest.mark.parametrize("more", [WRITES_A_HEADER, NAMED_LIKE_A_LIBRARY], ids=["in setup.py", "in a module"])
def test_a_project_that_prepares_each_extension_itself_is_built_in_turn(tmp_path, more):
    files = build(tmp_path, more=more)
    assert files["workers"] == b"1"
    assert b"written for one" in files["one"] and b"written for two" in files["two"]


@pytest.mark.parametrize("more", [WRAPS_THE_COMPILER, PATCHES_SUBPROCESS], ids=["compiler", "subprocess"])
def test_a_projects_wrapper_sees_every_file(tmp_path, more):
    files = build(tmp_path, more=more)
    assert b"I am number1" in files["one"] and b"I am number2" in files["two"]


def test_what_a_project_writes_at_one_link_reaches_the_next_compile(tmp_path):
    extensions = (("one", {}), ("two", {"extra_compile_args": ["-include", "late.h"]}))
    files = build(tmp_path, more=WRITES_AT_THE_LINK, extensions=extensions)
    assert b"I am one" in files["one"] and b"I am after_one" in files["two"]


def test_torchs_ninja_builds_run_together_and_keep_their_relative_flags(tmp_path):
    setup = SETUP.format(
        more="", patience=300, extensions=[(one, {"extra_compile_args": ["-I../../inc"]}) for one in "ab"]
    )
    setup = setup.replace(
        "from setuptools.command.build_ext import", "from torch.utils.cpp_extension import BuildExtension as"
    )
    files = {
        "setup.py": setup,
        "module.cpp": MODULE,
        "inc/answer.h": ANSWER,
    }
    project = write_files(tmp_path / "twins", files)
    torchkiln(
        "build", project, *FOR_OLD_CPU, "--dist", tmp_path / "dist", "--no-test", "--no-port", MAX_JOBS="2"
    )
    with zipfile.ZipFile(next(tmp_path.glob("dist/whl/*/*.whl"))) as wheel:
        assert wheel.read("workers.txt") == b"2"


def test_no_more_compiles_start_after_an_error(tmp_path):
    broken = {"extra_compile_args": ["-Dsaid=1"]}
    said = build(tmp_path, extensions=[(f"m{number}", broken) for number in range(6)], status=1)
    log = Path(re.search(r"full log: (\S+)", said)[1]).read_text()
    assert "-DNAME=m0" in log and "-DNAME=m2" not in log


@pytest.mark.parametrize("optional", [False, True])
def test_an_error_in_a_later_extension_fails_the_build(optional, tmp_path):
    broken = {"extra_compile_args": ["-Dsaid=1"], "optional": optional}
    assert "error: expected" in build(tmp_path, extensions=(("one", {}), ("two", broken)), status=1)


@pytest.fixture
def environment(tmp_path):
    source = write_files(tmp_path / "source", {"a.cpp": f'const char* id = "{uuid.uuid4()}";\n'})
    active = toolchain_for(("9.0",)).activate(tmp_path / "work").inheriting({"PATH": os.environ["PATH"]})
    return active.configured(project=Project(str(source), name=str(uuid.uuid4())))


def test_a_compile_leaves_its_time_and_memory(environment):
    source = environment.config.project.source
    assert environment.run(["g++", "-c", "a.cpp", "-o", "a.o"], cwd=source).status == 0
    cost = costs.recorded(environment.config, f"{source}/a.cpp")
    assert cost.seconds > 0 and 10 << 20 < cost.memory < 2 << 30


@pytest.mark.parametrize(("kills", "status"), [(1, 0), (2, 137)])
def test_a_compile_that_is_killed_runs_once_more_with_all_the_memory(kills, status, environment, tmp_path):
    pool, count = (
        environment.config.pool._replace(folder=str(tmp_path / "pool"), memory=40),
        tmp_path / "count",
    )
    script = f"""#!/bin/sh
    case " $* " in *" -E "*) ;; *)
      for unit in {pool.folder}/*/memory[0-9]*; do flock -n "$unit" true || echo; done | wc -l >> {count}
      [ $(wc -l < {count}) -gt {kills} ] || kill -9 $$ ;;
    esac
    exec {environment.config.programs["g++"]} "$@"
    """
    (tmp_path / "g++").write_text(script)
    (tmp_path / "g++").chmod(0o755)
    environment = environment.configured(pool=pool, programs={"g++": str(tmp_path / "g++")})
    done = environment.run(["g++", "-c", "a.cpp", "-o", "a.o"], cwd=environment.config.project.source)
    assert (done.status, count.read_text().split()) == (status, ["3", "40"])


def test_a_file_with_no_exported_name_gives_the_same_bytes_each_time(environment):
    source = environment.config.project.source
    kernel = "namespace { __global__ void k(int* x) { *x = 1; } } static void* volatile p = (void*)k;\n"
    write_files(Path(source), {"k.cu": kernel})
    environment = environment.configured(project=environment.config.project._replace(recompile=True))
    for name in ("1.o", "2.o"):
        assert environment.run(["nvcc", "-c", "k.cu", "-o", name], cwd=source).status == 0
    assert not any(one.why_plain for one in reports.compiles(environment.config.layout.compiles))
    subprocess.run(["cmp", "1.o", "2.o"], cwd=source, check=True)


def test_one_source_with_two_configurations_gives_two_kernels(environment):
    source = Path(environment.config.project.source)
    kernel = "namespace { __global__ void k(int* x) { *x = 1; } } void NAME(int* x) { k<<<1, 1>>>(x); }\n"
    write_files(source, {"k.cu": kernel, "x/config.h": "#define NAME x\n", "y/config.h": "#define NAME y\n"})
    for name in "xy":
        words = ["-Xcompiler", "-fPIC", "-include", f"{name}/config.h", "-c", "k.cu", "-o", f"{name}.o"]
        assert environment.run(["nvcc", *words], cwd=source).status == 0
    linked = environment.run(["nvcc", "-shared", "x.o", "y.o", "-o", "k.so"], cwd=source)
    assert linked.status == 0, linked.output


def with_gccs_script(folder, archs, line):
    """Return a toolchain whose gcc is a script with this line, in which REAL stands for the compiler."""
    source = write_files(folder / "source", {"k.cu": KERNEL})
    active = toolchain_for(archs).activate(folder / "work").inheriting({"PATH": os.environ["PATH"]})
    programs = dict(active.config.programs)
    for name in ("gcc", "g++"):
        (folder / name).write_text(f"#!/bin/sh\n{line.replace('REAL', programs[name])}\n")
        (folder / name).chmod(0o755)
        programs[name] = str(folder / name)
    return source, active.configured(project=Project(str(source), recompile=True), programs=programs)


@pytest.mark.parametrize("archs", [("9.0",), ("8.0", "9.0+PTX")], ids=" ".join)
def test_host_code_that_is_compiled_beside_ptxas_gives_the_object_of_the_usual_order(archs, tmp_path):
    calls = tmp_path / "calls"
    source, active = with_gccs_script(tmp_path, archs, f'echo "$@" >> {calls}; exec REAL "$@"')
    for name, flags in (("usual.o", ["-Xcompiler", "-g0"]), ("early.o", [])):
        assert active.run(["nvcc", *flags, "-c", "k.cu", "-o", name], cwd=source).status == 0
        assert ("-x assembler" in calls.read_text()) == (name == "early.o")
    assert not any(one.why_plain for one in reports.compiles(active.config.layout.compiles))
    assert (source / "early.o").read_bytes() == (source / "usual.o").read_bytes()


def test_link_time_optimization_that_no_flag_shows_keeps_the_kernels(tmp_path):
    source, active = with_gccs_script(tmp_path, ("9.0",), 'exec REAL -fPIC -flto -ffat-lto-objects "$@"')
    assert active.run(["nvcc", "-c", "k.cu", "-o", "k.o"], cwd=source).status == 0
    assert active.run(["g++", "-shared", "k.o", "-o", "k.so"], cwd=source).status == 0
    with (source / "k.so").open("rb") as file:
        assert ELFFile(file).get_section_by_name(".nv_fatbin").data_size > 1000
