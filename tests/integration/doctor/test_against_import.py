"""`doctor` and `audit --interpreter` against a real import, in sound environments and in broken ones."""

import dataclasses
import os
import random
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.binaries import MODULE, record, wheel
from support.wheels import check_file
from torchkiln import doctor
from torchkiln.archives.unpack import unpack
from torchkiln.audit import loader
from torchkiln.binary.elf import read_elf
from torchkiln.build.stamp import guard
from torchkiln.errors import BadInput
from torchkiln.host import interpreter
from torchkiln.toolchain import conda

IMPORT = b"import torch\nfrom . import _C\n"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
BESIDE = "$ORIGIN/../vendor/lib"
CASES = []


def rpath(folders):
    return f"-Wl,--disable-new-dtags,-rpath,{folders}"


def runpath(folders):
    return f"-Wl,--enable-new-dtags,-rpath,{folders}"


class Stage:
    """An environment with a small torch, and the makings of a package named ext."""

    def __init__(self, binaries, env, folder, monkeypatch):
        self.binaries, self.env, self.folder, self.monkeypatch = binaries, env, folder, monkeypatch
        self.record = None
        binaries.install_torch(env.site)

    def library(self, name, *flags, calls=(), defines=None):
        """libNAME.so.1, which defines the function NAME."""
        declared = "".join(f"int {function}();" for function in calls)
        body = "".join(f"{function}() + " for function in calls)
        source = f'extern "C" {{ {declared} int {defines or name}() {{ return {body} 1; }} }}'
        return self.binaries.library(source, *flags, name=f"lib{name}.so.1")

    def module(self, *flags, calls=(), torch=True, name="_C"):
        source = "".join(
            f'extern "C" int {function}(); auto use_{function} = {function};' for function in calls
        )
        source += "namespace at { int relu(int); } auto use_torch = at::relu;" * bool(torch)
        links = [self.binaries.torch_libraries()["torch_cpu"]] * (torch is True)
        return self.binaries.library(source + MODULE, f"-DNAME={name}", *links, *flags, name=f"{name}.so")

    def package(self, *flags, init=IMPORT, calls=("dep",), **options):
        return {"ext/__init__.py": init, "ext/_C.so": self.module(*flags, calls=calls, **options)}

    def put(self, folder, *libraries):
        """Into site-packages, unless the folder is absolute."""
        (self.env.site / folder).mkdir(parents=True, exist_ok=True)
        return [Path(shutil.copy(library, self.env.site / folder)) for library in libraries][-1]

    def dep(self, folder="vendor/lib"):
        self.put(folder, self.library("dep"))
        return self.library("dep")

    def versioned(self, *versions):
        script = self.folder / f"{'-'.join(versions)}.map"
        script.write_text("".join(f"{v} {{}};" for v in versions[:-1]) + f"{versions[-1]} {{ dep; }};")
        return self.library("dep", f"-Wl,--version-script,{script}")

    def library_path(self, *libraries):
        self.monkeypatch.setenv("LD_LIBRARY_PATH", str(self.put(self.folder / "searched", *libraries).parent))

    def torch_also_loads(self, library):
        with (self.env.site / "torch/__init__.py").open("a") as source:
            source.write(f"ctypes.CDLL({str(library)!r})\n")

    def guarded(self, files, **recorded):
        """As torchkiln stamps it."""
        self.record, tree = record(**recorded), self.folder / "stamped"
        unpack(wheel(self.folder, files), tree)
        guard.add(tree, {path: read_elf(path) for path in tree.rglob("*.so")}, self.record, None)
        return {str(path.relative_to(tree)): path for path in (tree / "ext").rglob("*.*")}

    def imports(self):
        return subprocess.run([self.env.python, "-Bc", "import ext"], capture_output=True, text=True)


def for_arm(library):
    content = library.read_bytes()
    return content[:18] + (183).to_bytes(2, "little") + content[20:]


def case(*said):
    """A broken case names what the errors must say. A sound one must get no finding from the loader."""

    def register(make):
        CASES.append(pytest.param(make, said, id=make.__name__))

    return register


@pytest.fixture
def stage(binaries, env, tmp_path, monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    # Neither has a part in loading, and asking takes most of doctor's time.
    monkeypatch.setattr("torchkiln.host.gpu.survey", doctor.machine.gpu.Survey)
    monkeypatch.setattr("torchkiln.host.toolkit.nvcc", lambda home: None)
    return Stage(binaries, env, tmp_path, monkeypatch)


@case()
def only_torch(s):
    return s.package(calls=())


@case("libdep.so.1", "vendor/lib/libdep.so.1, but nothing has loaded it")
def installed_but_unreached(s):
    return s.package(s.dep())


@case("libdep.so.1", "no RPATH leads there")
def installed_among_nvidias_but_unreached(s):
    return s.package(s.dep("nvidia/cu13/lib"))


@case("no RPATH leads there")
def in_torchs_folder_but_not_loaded_by_torch(s):
    return s.package(s.dep("torch/lib"))


@case("ext/lib/libdep.so.1", "$ORIGIN/lib")
def shipped_but_unreached(s):
    return {**s.package(s.library("dep")), "ext/lib/libdep.so.1": s.library("dep")}


@case("no RPATH leads there")
def unreached_and_waived(s):
    s.record = record(waivers={"unresolved-symbol": "it is a requirement"})
    return s.package(s.dep(), torch=False)


@case("needs libdep.so.1, which the environment of torch 2.11.0+cu130 lacks")
def not_installed_while_another_library_loads(s):
    return {**s.package(s.library("dep")), "ext/libother.so.1": s.library("other")}


@case()
def reached_by_rpath(s):
    return s.package(s.dep(), rpath(BESIDE))


@case()
def reached_by_library_path(s):
    s.library_path(s.library("dep"))
    return s.package(s.library("dep"))


def chain(s, search):
    outer = s.library("outer", s.dep(), calls=["dep"])
    s.put("vendor/lib", outer)
    return s.package(outer, search(BESIDE), calls=["outer"])


@case()
def rpath_is_inherited(s):
    return chain(s, rpath)


@case("libouter.so.1, which needs libdep.so.1")
def runpath_is_not_inherited(s):
    return chain(s, runpath)


@case("libouter.so.1, which needs 1 symbol", "lacks: gone")
def a_dependency_lacks_a_symbol(s):
    outer = s.library("outer", calls=["gone"])
    s.put("vendor/lib", outer)
    return s.package(outer, rpath(BESIDE), calls=["outer"])


def old_copy_in_library_path(s, search):
    s.put("vendor/lib", s.versioned("DEP_1", "DEP_2"))
    s.library_path(s.versioned("DEP_1"))
    return s.package(s.versioned("DEP_1", "DEP_2"), search(BESIDE))


@case()
def rpath_outranks_library_path(s):
    return old_copy_in_library_path(s, rpath)


@case("needs DEP_2", "stops at DEP_1", "out of LD_LIBRARY_PATH")
def library_path_outranks_runpath(s):
    return old_copy_in_library_path(s, runpath)


@case("needs DEP_2", "torch/lib/libdep.so.1, which stops at DEP_1")
def torch_has_loaded_an_older_copy(s):
    s.put("vendor/lib", s.versioned("DEP_1", "DEP_2"))
    s.torch_also_loads(s.put("torch/lib", s.versioned("DEP_1")))
    return s.package(s.versioned("DEP_1", "DEP_2"), rpath(BESIDE))


@case("needs GLIBC_2.99", "stops at GLIBC_2.", "newer system")
def needs_a_newer_glibc(s):
    (s.folder / "future.map").write_text("GLIBC_2.99 { dep; };")
    script = f"-Wl,--version-script,{s.folder}/future.map"
    return s.package(s.binaries.library('extern "C" void dep() {}', script, "-nostdlib", name="libm.so.6"))


@case("at::relu(int)", "libtorch_cpu.so defines them", "-ltorch_cpu")
def torch_has_the_symbol_but_is_not_linked(s):
    return s.package(calls=(), torch="unlinked")


@case("dlink=True")
def device_code_that_was_never_linked(s):
    return s.package(calls=["__cudaRegisterLinkedBinary_1a2b_4_k_cu"])


@case("PyFuture_Call", "another Python's headers")
def a_symbol_of_another_python(s):
    return s.package(calls=["PyFuture_Call"])


@case("before anything imports torch")
def torch_is_imported_too_late(s):
    return s.package(calls=(), init=b"from . import _C\nimport torch\n")


@case()
def torch_is_imported_by_another_package(s):
    (s.env.site / "framework.py").write_text("import torch")
    return s.package(calls=(), init=b"import framework\nfrom . import _C\n")


@case("for another Python", SUFFIX)
def built_for_another_python(s):
    return {"ext/__init__.py": IMPORT, "ext/_C.cpython-36m-x86_64-linux-gnu.so": s.module()}


@case()
def built_for_this_python_and_another(s):
    names = (f"ext/_C{SUFFIX}", "ext/_C.cpython-36m-x86_64-linux-gnu.so")
    return {"ext/__init__.py": IMPORT, **dict.fromkeys(names, s.module())}


@case("does not define PyInit__C")
def a_module_under_another_name(s):
    return s.package(calls=(), name="other")


@case("is built for aarch64, not x86_64")
def built_for_another_machine(s):
    return {"ext/__init__.py": IMPORT, "ext/_C.so": for_arm(s.module())}


@case("libdep.so.1 is for another machine")
def a_dependency_for_another_machine(s):
    s.put("vendor/lib", s.library("dep")).write_bytes(for_arm(s.library("dep")))
    return s.package(s.library("dep"), rpath(BESIDE))


@case()
def another_machines_copy_is_passed_over(s):
    s.put("vendor/arm", s.library("dep")).write_bytes(for_arm(s.library("dep")))
    return s.package(s.dep(), rpath(f"$ORIGIN/../vendor/arm:{BESIDE}"))


@case("libdep.so.1, which is not a Linux shared library")
def a_file_that_is_no_library_ends_the_search(s):
    s.put("vendor/text", s.library("dep")).write_text("version https://git-lfs.github.com/spec/v1\n" * 3)
    return s.package(s.dep(), rpath(f"$ORIGIN/../vendor/text:{BESIDE}"))


@case("libcuda.so.77", "NVIDIA's driver")
def needs_the_driver(s):
    return s.package(s.binaries.library("", name="libcuda.so.77"), calls=())


def preloading(s, code):
    head = "import ctypes, glob, os\nSITE = os.path.dirname(os.path.dirname(__file__))\n"
    return s.package(s.dep(), init=f"{head}{code}\n".encode() + IMPORT)


@case()
def preloaded_by_its_path(s):
    return preloading(s, "ctypes.CDLL(os.path.join(SITE, 'vendor', 'lib', 'libdep.so.1'))")


@case()
def preloaded_by_a_pattern_in_a_function(s):
    loop = "for path in glob.glob(SITE + '/vendor/lib/*.so*'): ctypes.cdll.LoadLibrary(path)"
    return preloading(s, f"def preload():\n    {loop}\npreload()")


@case()
def preloaded_by_the_package_that_holds_it(s):
    files = preloading(s, "import vendor")
    (s.env.site / "vendor/__init__.py").write_text(
        "import ctypes; ctypes.CDLL(__path__[0] + '/lib/libdep.so.1')"
    )
    return files


@case("no RPATH leads there")
def the_package_that_holds_it_loads_nothing(s):
    return preloading(s, "import vendor")


@case("no RPATH leads there")
def the_preload_is_never_called(s):
    return preloading(s, "def preload(): ctypes.CDLL(SITE + '/vendor/lib/libdep.so.1')")


@case("ext/__init__.py", "by its full path")
def preloaded_by_its_bare_name(s):
    return preloading(s, "ctypes.CDLL('libdep.so.1')")


def unlinked(s, mode):
    init = f"import ctypes\nctypes.CDLL(__path__[0] + '/libdep.so.1', ctypes.{mode})\n".encode() + IMPORT
    return {**s.package(init=init), "ext/libdep.so.1": s.library("dep")}


@case()
def symbols_of_a_global_preload(s):
    return unlinked(s, "RTLD_GLOBAL")


@case("lacks: dep", "-ldep")
def symbols_of_a_local_preload(s):
    return unlinked(s, "RTLD_LOCAL")


@case("ext/ops.so", "libdep.so.1")
def an_operator_library_that_does_not_load(s):
    init = IMPORT + b"for name in ['ops']: torch.ops.load_library(f'{__path__[0]}/{name}.so')"
    return {**s.package(calls=(), init=init), "ext/ops.so": s.library("ops", s.library("dep"))}


def cuda_library(s, folder):
    library = s.binaries.library('extern "C" void dep() {}', name="libcusolver.so.99")
    s.put(folder, library)
    return s.guarded(s.package(library))


@case()
def preloaded_by_the_import_guard(s):
    return cuda_library(s, "nvidia/cusolver/lib")


@case("libcusolver.so.99")
def where_the_import_guard_does_not_look(s):
    return cuda_library(s, "vendor/lib")


@case("old C++ ABI")
def refused_by_the_import_guard(s):
    return s.guarded(s.package(calls=()), cxx11_abi=False)


@case("does not import", "No module named 'sympy'")
def torch_does_not_import(s):
    (s.env.site / "torch/__init__.py").write_text("import sympy")
    return s.package(calls=())


@case("imports torch, which is not installed")
def torch_is_not_installed(s):
    shutil.rmtree(s.env.site / "torch")
    return s.package(calls=(), torch=False)


def verdicts(kiln, stage, files):
    """Of the audit before the wheel is installed, and of doctor after."""
    path = wheel(stage.folder, files, "1.0", record=stage.record, tag="py3-none-linux_x86_64")
    audited = kiln("audit", path, "--interpreter", stage.env.python, "--json")
    unpack(path, stage.env.site)
    return audited, kiln("doctor", "--interpreter", stage.env.python, "--json")


def of_loading(done):
    """The small packages here have no kernels, whatever their records say."""
    others = ("no-device-code", "needs-cuda-torch", "unused-library", "bad-cuda-home", "no-torch")
    return [finding for finding in done.json["findings"] if finding["code"] not in others]


@pytest.mark.parametrize(("make", "said"), CASES)
def test_the_verdict_is_the_imports(kiln, stage, make, said):
    files = make(stage)
    if stage.record:
        stage.record.waivers["no-device-code"] = "none is needed here"
    answers = verdicts(kiln, stage, files)
    imported = stage.imports()
    assert (imported.returncode == 0) == (not said), imported.stderr
    for done in answers:
        assert (done.status, done.json["ok"]) == (imported.returncode, not said), done.out
        text = " ".join(f"{f['path']} {f['message']} {f['fix']}" for f in of_loading(done))
        assert [words for words in said if words not in text] == [], text
        assert said or not text


def test_random_layouts_of_libraries(kiln, stage):
    """A chain of three libraries, each in any of three folders and with any kind of search path."""
    chance, outcomes = random.Random(12), []
    searches = [
        (),
        *((kind(f"$ORIGIN/../{to}"),) for kind in (rpath, runpath) for to in ("a", "a:$ORIGIN/../b")),
    ]
    for _ in range(16):
        for name in ("a", "b", "c", "ext"):
            shutil.rmtree(stage.env.site / name, ignore_errors=True)
        inner = stage.library("dep")
        outer = stage.library("outer", inner, *chance.choice(searches), calls=["dep"])
        for library in (inner, outer):
            stage.put(chance.choice("aabc"), library)
        stage.monkeypatch.setenv("LD_LIBRARY_PATH", chance.choice(["", str(stage.env.site / "c")]))
        path = wheel(stage.folder, stage.package(outer, *chance.choice(searches), calls=["outer"]), "1.0")
        status = kiln("audit", path, "--interpreter", stage.env.python).status
        unpack(path, stage.env.site)
        outcomes.append((status, stage.imports().returncode))
    assert set(outcomes) == {(0, 0), (1, 1)}


def test_damaged_tables_give_a_verdict_or_a_clear_error(stage):
    chance, outcomes = random.Random(5), set()
    sound = stage.versioned("DEP_1", "DEP_2")
    files = stage.package(sound, rpath("$ORIGIN"))
    for _ in range(60):
        member = chance.choice(["ext/_C.so", "ext/libdep.so.1"])
        content = bytearray(files.get(member, sound).read_bytes())
        for _ in range(6):
            content[chance.randrange(64, 1600)] = chance.randrange(256)
        path = wheel(stage.folder, {**files, "ext/libdep.so.1": sound, member: bytes(content)}, "1.0")
        try:
            outcomes.add(bool(check_file(path, site_packages=[stage.env.site])))
        except BadInput as error:
            outcomes.add("truncated or damaged" in error.message and "refused")
    assert outcomes == {True, False, "refused"}


def test_the_fix_for_an_unreached_library_works(kiln, stage):
    _, diagnosed = verdicts(kiln, stage, chain(stage, runpath))
    (finding,) = of_loading(diagnosed)
    program, *arguments = shlex.split(finding["fix"].partition("&& ")[2])
    subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True)
    assert stage.imports().returncode == kiln("doctor", "--interpreter", stage.env.python).status == 0


def test_a_plug_in_that_the_import_does_without_is_a_warning(kiln, stage):
    init = IMPORT + b"try:\n    from . import _video\nexcept ImportError:\n    pass\n"
    plug_in = stage.module(stage.library("dep"), name="_video")
    answers = verdicts(kiln, stage, {**stage.package(calls=(), init=init), "ext/_video.so": plug_in})
    assert stage.imports().returncode == 0
    for done in answers:
        assert [(f["path"], f["severity"]) for f in of_loading(done)] == [("ext/_video.so", "warning")]


@pytest.mark.parametrize(
    ("lost", "said"), [("ext/_C.so", "has lost ext/_C.so"), ("einops.py", "imports einops")]
)
def test_what_was_removed_after_the_install(kiln, stage, lost, said):
    (stage.env.site / "einops.py").touch()
    assert verdicts(kiln, stage, stage.package(calls=(), init=b"import einops\n" + IMPORT))[1].status == 0
    (stage.env.site / lost).unlink()
    done = kiln("doctor", "--interpreter", stage.env.python)
    assert (done.status, stage.imports().returncode, said in done.out) == (1, 1, True)


def test_the_release_that_a_wheel_replaces_lends_it_nothing(kiln, stage):
    files = stage.package(stage.library("dep"), rpath("$ORIGIN"))
    assert verdicts(kiln, stage, {**files, "ext/libdep.so.1": stage.library("dep")})[0].status == 0
    assert kiln("audit", wheel(stage.folder, files, "2.0"), "--interpreter", stage.env.python).status == 1


def test_torch_hidden_by_library_path(kiln, stage):
    stage.torch_also_loads(stage.env.site / "torch/lib/libouter.so.1")
    stage.put("torch/lib", stage.library("dep"))
    stage.put("torch/lib", stage.library("outer", stage.library("dep"), runpath("$ORIGIN"), calls=["dep"]))
    stage.library_path(stage.library("dep", defines="older"))
    (finding,) = of_loading(kiln("doctor", "--interpreter", stage.env.python, "--json"))
    assert (finding["code"], "once that is unset" in finding["fix"]) == ("torch-import-fails", True)


def test_an_executable_stack_counts_from_glibc_2_41(stage):
    unpack(wheel(stage.folder, stage.package("-Wl,-z,execstack", calls=()), "1.0"), stage.env.site)

    def codes(glibc):
        python = dataclasses.replace(interpreter.examine(stage.env.python), glibc=glibc)
        return [finding.code for finding in doctor.diagnose(python).findings if finding.severity == "error"]

    assert (codes("2.40"), codes("2.41")) == ([], ["executable-stack"])
    assert bool(codes(interpreter.examine(stage.env.python).glibc)) == bool(stage.imports().returncode)


def test_the_audit_runs_nothing_of_the_package(kiln, stage):
    mark = stage.folder / "ran"
    source = f'#include <stdio.h>\nFILE* made = fopen("{mark}", "w");'
    files = {"ext/__init__.py": f"open({str(mark)!r}, 'w')\n".encode() + IMPORT, "ext/_C.so": stage.module()}
    files["ext/libmark.so"] = stage.binaries.library(source, name="libmark.so")
    stage.monkeypatch.setattr("torchkiln.doctor.imports.check", lambda *_: [])  # the one step that imports
    assert [done.status for done in verdicts(kiln, stage, files)] == [0, 0]
    # Not even where importing torch would run it.
    stage.torch_also_loads(stage.env.site / "ext/libmark.so")
    for target in ("ext", "ext/libmark.so"):
        assert kiln("audit", stage.env.site / target, "--interpreter", stage.env.python, "--json").json
    assert not mark.exists()
    assert (stage.imports().returncode, mark.exists()) == (0, True)


def test_a_build_is_held_to_the_same_rules(stage):
    def errors(*flags, sites=()):
        path = wheel(stage.folder, stage.package(stage.library("dep"), *flags), "1.0")
        findings = check_file(path, site_packages=[stage.env.site, *sites], ours=True)
        return [finding.fix for finding in findings if finding.severity == "error"]

    requirements = stage.put(stage.folder / "requirements/vendor/lib", stage.library("dep")).parents[2]
    assert errors(sites=[requirements]) == [f"link _C.so with -Wl,-rpath,'{BESIDE}'"]
    assert errors(rpath(BESIDE), sites=[requirements]) == []
    stage.library_path(stage.library("dep"))
    assert len(errors(rpath(requirements / "vendor/lib"))) == 1


@pytest.mark.parametrize(
    ("requires", "search", "severity"),
    [(["vendor"], BESIDE, "warning"), (["vendor"], "$ORIGIN/lib", "error"), ([], BESIDE, "error")],
)
def test_a_build_may_take_a_library_from_a_requirement(stage, requires, search, severity):
    files = stage.package(stage.library("dep"), rpath(search))
    path = wheel(stage.folder, files, "1.0", requires=["torch==2.11.*", *requires])
    (finding,) = check_file(path, site_packages=[stage.env.site], ours=True)
    assert (finding.severity, "libdep.so.1" in finding.message) == (severity, True)


def test_the_system_is_searched_as_the_loader_does():
    listed = subprocess.run(
        ["ldd", shutil.which("ls")], capture_output=True, text=True, env={"PATH": os.defpath}
    )
    pairs = [line.split()[:3:2] for line in listed.stdout.splitlines() if " => /" in line]
    found = {name: next(filter(Path.exists, loader._system_candidates(name, "x86_64"))) for name, _ in pairs}
    assert pairs and found == {name: Path(path) for name, path in pairs}


@pytest.mark.parametrize(
    ("search", "first", "fails"),
    [([], b"", True), ([runpath("$ORIGIN")], b"", False), ([runpath("$ORIGIN")], b"import numpy\n", True)],
    ids=["the-interpreters-rpath", "a-runpath", "numpy-chose-first"],
)
def test_a_conda_environments_old_libstdcxx(kiln, stage, search, first, fails):
    """conda's python has an RPATH to its own lib/, which counts unless the library has a RUNPATH."""
    prefix = conda.environment("old-libstdcxx", ["python 3.11.* *_cpython", "libstdcxx-ng=11.2"]).path
    stage.monkeypatch.setenv("PYTHONPATH", str(stage.env.site))
    stage.env = SimpleNamespace(python=prefix / "bin/python", site=stage.env.site)
    # A torch that loads no libstdc++ leaves the choice to the extension.
    (stage.env.site / "torch/__init__.py").write_text(
        "from types import SimpleNamespace as space\n"
        "version, cuda = space(cuda=None), space(is_available=bool)"
    )
    waits = "#include <condition_variable>\n"
    waits += "void wait(std::condition_variable& on, std::unique_lock<std::mutex>& lock) { on.wait(lock); }"
    newer = next(filter(Path.exists, loader._system_candidates("libstdc++.so.6", "x86_64")))
    if "GLIBCXX_3.4.30" not in read_elf(newer).defined_versions:
        pytest.skip("this system's libstdc++ is no newer than the conda environment's")
    library = stage.binaries.library(waits + MODULE, "-DNAME=_C", "-nostdlib", newer, *search)
    stage.put("numpy", stage.module(torch=False)).with_name("__init__.py").write_text("from . import _C")
    answers = verdicts(kiln, stage, {"ext/__init__.py": first + IMPORT, "ext/_C.so": library})
    assert ("GLIBCXX_3.4.30" in stage.imports().stderr) == stage.imports().returncode == fails
    for done in answers:
        assert done.status == len(of_loading(done)) == fails, done.out
        for finding in of_loading(done):
            assert "needs GLIBCXX_3.4.30" in finding["message"]
            assert f"{prefix}/lib/libstdc++.so.6, which stops at GLIBCXX_3.4.29" in finding["message"]
            assert finding["fix"] == f'run: conda install -p {prefix} -c conda-forge "libstdcxx-ng>=12"'
