"""Time torchkiln's builds beside what projects do today, in one run.

    python benchmarks/build_speed.py [--only NAME]... [--output FILE]

The baseline, for each cell: a new virtual environment, `pip install torch` from a warm pip cache,
`pip wheel --no-build-isolation` with the same compilers and ninja, and `auditwheel repair`. Neither side
runs tests. Toolchains come from the usual cache, but each clean build gets an empty compiler cache.

The parts named cpu-* count CPU-seconds, and their baseline is `pip wheel` alone.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import compile_cost

from torchkiln import settings
from torchkiln.build.sources import stage
from torchkiln.model import archs, platforms, table
from torchkiln.model.cell import Cell
from torchkiln.model.variant import Variant
from torchkiln.recipes import load
from torchkiln.store import cache
from torchkiln.toolchain import conda, layers, torch

REPOSITORY = Path(__file__).resolve().parent.parent
OLD_VARIANTS = ("cpu", "cu102", "cu113", "cu116")


def cell_of(recipe, torch_version, variant, python):
    return Cell(recipe, table.find(torch_version, Variant.parse(variant)), python)


TORCHSORT = cell_of("torchsort", "2.11.0", "cu130", "3.12")


def timed(*words, cwd=None, env=None):
    started = time.perf_counter()
    done = subprocess.run([*map(str, words)], cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, words))} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return time.perf_counter() - started


class Bench:
    def __init__(self, scratch, torchsort_archs):
        self.scratch = scratch
        self.torchsort_archs = torchsort_archs
        self.rows = []
        self.baselines = {}
        self._warm = set()

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def report(self, work, ours, reference, against, target, met):
        row = {"work": work, "seconds": ours, "reference": reference, "against": against}
        self.rows.append({**row, "target": target, "met": met})
        line = f"{work}: {ours:.2f} s"
        if reference:
            line += f" against {reference:.1f} s ({against}): {ours / reference:.1%}, {reference / ours:.1f}x"
        print(f"{line}. {target}: {'met' if met else 'MISSED'}")

    def kiln(self, *words, cwd, compiler_cache, **variables):
        options = ["--env", f"CCACHE_DIR={compiler_cache}"]
        options += ["--no-test", "--builder", "native"] if words[0] == "build" else []
        return timed(
            sys.executable, "-m", "torchkiln", *words, *options, cwd=cwd, env={**os.environ, **variables}
        )

    def baseline(self, recipe, cell, arch_list):
        toolchain, _ = compile_cost.fetch(recipe, cell)
        tools, work = toolchain.compilers, self.folder()
        python = work / "env/bin/python"
        wanted = [
            f"torch==={cell.torch.version}",
            "numpy",
            "setuptools",
            "wheel",
            "ninja",
            "auditwheel",
            "patchelf",
        ]
        wanted += torch.compatible_releases(cell.torch.version)
        pip = ["-m", "pip", "install", "--cache-dir", self.scratch / "pip"]
        if cell.torch.version not in self._warm:
            timed(tools.python.executable, "-m", "venv", work / "warm")
            timed(work / "warm/bin/python", "-m", "pip", "download", *pip[3:], "-d", work / "warm", *wanted)
            self._warm.add(cell.torch.version)
        env = compile_cost.plain_variables(toolchain, cell, arch_list, work, python)
        with stage.staged(recipe) as source:
            project = stage.copy_for_build(source, work / "source") / recipe.source.subdirectory
            steps = {
                "environment": timed(tools.python.executable, "-m", "venv", work / "env"),
                "install": timed(python, *pip, *wanted),
                "compile": timed(
                    python,
                    "-m",
                    "pip",
                    "wheel",
                    "--no-build-isolation",
                    "--no-deps",
                    "-w",
                    work,
                    project,
                    env=env,
                ),
            }
        (wheel,) = work.glob("*.whl")
        excluded = [
            word
            for name in ("libc10*", "libtorch*", "libcudart*", "libgomp*")
            for word in ("--exclude", name)
        ]
        steps["repair"] = timed(python, "-m", "auditwheel", "repair", *excluded, wheel, cwd=work, env=env)
        shutil.rmtree(work)
        self.baselines[cell.id] = steps
        print(
            f"  baseline {cell.id}: "
            + ", ".join(f"{name} {seconds:.1f} s" for name, seconds in steps.items())
        )
        return sum(steps.values())


def diffadam_copy(bench):
    folder = bench.folder()
    for name in ("pkg", "csrc", "examples", "recipes"):
        shutil.copytree(REPOSITORY / name, folder / name, ignore=shutil.ignore_patterns("build", "*.so"))
    shutil.copy(REPOSITORY / "LICENSE", folder)
    return folder


def edit_kernel(folder):
    with (folder / "csrc/kernels.cu").open("a") as source:
        source.write(f'extern "C" __global__ void edit_{time.time_ns()}(float* x) {{ *x += 1; }}\n')


def variants(bench):
    (recipe,) = load.find_recipes([str(REPOSITORY / "recipes/diffadam")])
    cells = [cell_of("diffadam", "1.12.1", variant, "3.10") for variant in OLD_VARIANTS]
    baselines = [
        bench.baseline(recipe, cell, ";".join(archs.with_ptx(cell.torch.archs)) if cell.cuda else "")
        for cell in cells
    ]
    where = {"cwd": diffadam_copy(bench), "compiler_cache": bench.folder()}
    ours = bench.kiln("build", "--torch", "1.12", **where)
    work = "diffadam's four torch 1.12 variants"
    bench.report(work, ours, sum(baselines), "baseline", "8x faster", sum(baselines) / ours >= 8)
    ours = bench.kiln("build", "--torch", "1.12", "--variant", "cu116", **where)
    met = ours < 1 and ours < 0.02 * baselines[-1]
    bench.report("a repeat with nothing changed", ours, baselines[-1], "baseline", "under 1 s and 2%", met)


def edit(bench):
    (recipe,) = load.find_recipes([str(REPOSITORY / "recipes/diffadam")])
    cell = cell_of("diffadam", "2.11.0", "cu130", "3.11")
    toolchain, _ = compile_cost.fetch(recipe, cell)
    where = {"cwd": diffadam_copy(bench), "compiler_cache": bench.folder()}
    clean = bench.kiln("build", "--cell", cell.id, **where)
    edit_kernel(where["cwd"])
    ours = bench.kiln("build", "--cell", cell.id, **where)
    bench.report(
        "diffadam after a kernel edit", ours, clean, "its clean build", "under 30%", ours < 0.3 * clean
    )
    python = layers.new_environment(
        toolchain.compilers.python, bench.folder(), [toolchain.torch.site_packages]
    )
    bench.kiln("develop", "--interpreter", python, **where)
    edit_kernel(where["cwd"])
    ours = bench.kiln("develop", "--interpreter", python, **where)
    bench.report("the same with develop", ours, None, None, "under 5 s", ours < 5)


@contextmanager
def redis(folder):
    server = conda.environment("redis", ["redis-server"]).path / "bin/redis-server"
    options = ["--port", "0", "--unixsocket", "socket", "--save", ""]
    with subprocess.Popen([server, *options], cwd=folder, stdout=subprocess.DEVNULL) as running:
        try:
            yield {"TORCHKILN_CCACHE_REMOTE": f"redis+unix:{folder}/socket"}
        finally:
            running.terminate()


def torchsort(bench):
    (recipe,) = load.find_recipes([str(REPOSITORY / "recipes/torchsort")])
    baseline = bench.baseline(recipe, TORCHSORT, bench.torchsort_archs)
    selectors = [
        "--torch",
        TORCHSORT.torch.version,
        "--variant",
        TORCHSORT.variant,
        "--python",
        TORCHSORT.python,
    ]
    selectors += ["--cuda-arch", bench.torchsort_archs]
    with stage.staged(recipe) as source:
        first, second = (shutil.copytree(source.root, bench.folder() / "torchsort") for _ in range(2))
    compiler_cache = bench.folder()

    def measure(work, factor, folder, compiler_cache, **variables):
        ours = bench.kiln(
            "build", folder, *selectors, cwd=folder.parent, compiler_cache=compiler_cache, **variables
        )
        target = f"{factor}x faster" if factor > 1 else "no slower"
        bench.report(f"torchsort, {work}", ours, baseline, "baseline", target, baseline / ours >= factor)

    with redis(bench.folder()) as remote:
        measure("first build", 1, first, compiler_cache, **remote)
        for work, folder in (("after a Python edit", first), ("edited, in another folder", second)):
            with (folder / "torchsort/ops.py").open("a") as module:
                module.write(f"# {work}\n")
            measure(work, 10, folder, compiler_cache)
        measure("empty compiler cache and Redis", 5, second, bench.folder(), **remote)


def first_builds(name, targets, arch_list=None):
    """`targets` holds the wanted speed-up by the number of Pythons. The plain cell is timed once."""

    def part(bench):
        (recipe,) = load.find_recipes([str(REPOSITORY / "recipes" / name)])
        cells = [cell_of(name, "2.11.0", "cu130", python) for python in compile_cost.PYTHONS[: max(targets)]]
        wanted = arch_list or ";".join(archs.with_ptx(cells[0].torch.archs))
        plain = compile_cost.with_pip(recipe, cells[0], wanted, bench.folder())
        print(f"  {name} for {wanted}: pip wheel takes {plain:.0f} CPU-seconds")
        work, ours = bench.folder(), 0
        for count, cell in enumerate(cells, 1):
            ours += compile_cost.with_torchkiln(recipe, cell, wanted, work)
            print(f"  {name}, {count} Pythons: {ours:.0f} CPU-seconds")
            if target := targets.get(count):
                title = f"{name}, {count} Python{'s' * (count > 1)}, CPU time"
                bench.report(
                    title, ours, plain * count, "pip wheel", f"{target}x", plain * count / ours >= target
                )

    return part


def cross(bench):
    (recipe,) = load.find_recipes([str(REPOSITORY / "recipes/torchsort")])
    builds = (table.find("2.11.0", TORCHSORT.variant, platform=one) for one in platforms.SUPPORTED.values())
    native, arm = (
        compile_cost.with_torchkiln(recipe, Cell("torchsort", build, "3.11"), "9.0", bench.folder())
        for build in builds
    )
    bench.report(
        "torchsort for aarch64, CPU time", arm, native, "for x86-64", "at most 1.3x", arm <= 1.3 * native
    )


def many_files(bench):
    """A repeat must read every file, so `sha256sum` is its peer."""
    where = {"cwd": diffadam_copy(bench), "compiler_cache": bench.folder()}
    words, written = ("build", "--torch", "1.12", "--variant", "cpu"), 0
    for count in (5_000, 50_000):
        for number in range(written, count):
            file = where["cwd"] / f"csrc/vendor/{number // 100}/{number}.h"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"int value{number};\n" * 50)
        written = count
        bench.kiln(*words, **where)
        ours = bench.kiln(*words, **where)
        peer = timed("find", "csrc", "-type", "f", "-exec", "sha256sum", "{}", "+", cwd=where["cwd"])
        bench.report(
            f"a repeat with {count:,} files", ours, peer, "sha256sum", "under 1 s + 3x", ours < 1 + 3 * peer
        )


def bytes_received():
    lines = Path("/proc/net/dev").read_text().splitlines()[2:]
    return sum(int(line.partition(":")[2].split()[0]) for line in lines if not line.strip().startswith("lo:"))


def first_run(bench):
    folder = bench.folder()
    timed("git", "clone", REPOSITORY, folder / "clone")
    env = {**os.environ, "TORCHKILN_CACHE": str(folder / "cache"), "PIP_NO_CACHE_DIR": "1"}
    received = bytes_received()
    seconds = timed(sys.executable, "-m", "venv", folder / "env") + timed(
        folder / "env/bin/pip", "install", "nox"
    )
    seconds += timed(folder / "env/bin/nox", "-s", "build-cu116", cwd=folder / "clone", env=env)
    fetched = bytes_received() - received
    disk = int(subprocess.check_output(["du", "-sB1", folder]).split()[0])
    bench.report("first nox -s build-cu116", seconds, None, None, "under 300 s", seconds < 300)
    bench.rows[-1] |= {"bytes_fetched": fetched, "bytes_on_disk": disk}
    print(f"  fetched {fetched / 1e9:.1f} GB, and takes {disk / 1e9:.1f} GB of disk")
    cache.remove_tree(folder)


PARTS = {
    "variants": variants,
    "edit": edit,
    "torchsort": torchsort,
    "cpu-nerfacc": first_builds("nerfacc", {1: 2.3, 5: 7}),
    "cpu-torchsort": first_builds("torchsort", {5: 3}),
    "cpu-cross": cross,
    "files": many_files,
    "first-run": first_run,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--torchsort-archs", default="9.0+PTX", help="for both sides (default: %(default)s)")
    parser.add_argument("--output", type=Path, help="write the figures as JSON")
    args = parser.parse_args()
    # Beside the cache, since torch does not fit in a small /tmp.
    settings.cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=settings.cache_dir().parent) as scratch:
        bench = Bench(Path(scratch), args.torchsort_archs)
        for name in args.only or PARTS:
            PARTS[name](bench)
    if args.output:
        machine = {"cores": os.cpu_count(), "platform": platform.platform()}
        figures = {"schema": 1, "machine": machine, "rows": bench.rows, "baselines": bench.baselines}
        args.output.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
