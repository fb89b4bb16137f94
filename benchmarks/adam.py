"""Times diffadam beside its peers in one run, and writes adam.json and adam.png."""

from __future__ import annotations

import argparse
import importlib.util
import json
import platform
import re
import statistics
import time
from pathlib import Path
from typing import Any, Callable, Iterator

import diffadam
import torch
from adam_cases import PEERS, Calls, differentiable_calls, in_place_calls, optimizer_calls, workloads
from diffadam import _images
from diffadam._library import TORCH_RELEASE

ROUNDS = 7
UNROLLED_STEPS = 5
SAMPLE_SECONDS = 0.05
# The powers of two and the thread counts of --sweep.
SWEEP = {f"2^{power}, threads={threads}": (power, threads) for threads in (1, 2) for power in range(18, 25)}

# Device, kind, work, ours, peer, measure, and the least that the peer's figure over ours may be.
TARGETS = [
    ("cuda", "in place", "one tensor, 134M", "diffadam", "copy", "seconds", 0.95),
    ("cuda", "in place", "GPT-2 small", "diffadam", "copy", "seconds", 0.95),
    ("cuda", "in place", "ResNet-50", "diffadam", "copy", "seconds", 0.95),
    ("cuda", "differentiable", "one tensor, 134M", "diffadam", "torch eager", "seconds", 5),
    ("cuda", "differentiable", "one tensor, 134M", "diffadam", "torch eager", "peak_bytes", 2),
    *(
        ("cuda", kind, work, ours, "torch eager", "seconds", target)
        for ours, target in (("diffadam", 12), ("diffadam flat", 20))
        for kind in ("differentiable", "unrolled")
        for work in ("GPT-2 small", "ResNet-50")
    ),
    ("cpu", "in place", "one tensor, 16M", "diffadam", "torch fused", "seconds", 1),
    ("cpu", "in place", "ResNet-50", "diffadam", "torch fused", "seconds", 1),
    *(("cpu", "sweep", work, "diffadam", "torch fused", "seconds", 1.1) for work in SWEEP),
]
IMAGE_TARGET = 1 / 1.1


def sample(call: Callable[[], object], count: int, device: str) -> tuple[float, float]:
    """Wall seconds a call, back to back: until the device is done, and until Python is."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    returned = time.perf_counter()
    wait()
    return (time.perf_counter() - start) / count, (returned - start) / count


def peak_bytes(call: Callable[[], object]) -> int:
    """The most that one call holds on the GPU, beyond its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return int(torch.cuda.max_memory_allocated() - before)


def measure(
    calls: Calls, device: str, round_count: int = ROUNDS, sample_seconds: float = SAMPLE_SECONDS
) -> Iterator[dict[str, Any]]:
    counts = {}
    for who, call in calls.items():
        sample(call, 2, device)
        counts[who] = max(1, round(sample_seconds / sample(call, 2, device)[0]))
    # The contenders take turns, so that a drift in the machine's speed meets them all.
    rounds = [
        {who: sample(call, counts[who], device) for who, call in calls.items()} for _ in range(round_count)
    ]
    for who, call in calls.items():
        walls, hosts = zip(*(each[who] for each in rounds))
        yield {
            "who": who,
            "seconds": statistics.median(walls),
            "host_seconds": statistics.median(hosts),
            "single_seconds": statistics.median(sample(call, 1, device)[0] for _ in range(ROUNDS)),
            "samples": walls,
            "peak_bytes": peak_bytes(call) if device == "cuda" else None,
        }


def with_images(images: _images.ImageSet, call: Callable[[], object]) -> Callable[[], object]:
    def swapped() -> object:
        own, _images.active = _images.active, images
        try:
            return call()
        finally:
            _images.active = own

    return swapped


def run(device: str, others: dict[str, _images.ImageSet], peers: list[str]) -> Iterator[dict[str, Any]]:
    kinds = {
        "in place": in_place_calls,
        "in place, bfloat16": lambda shapes, device: in_place_calls(shapes, device, torch.bfloat16),
        "differentiable": lambda shapes, device: differentiable_calls(shapes, device, peers),
        "unrolled": lambda shapes, device: differentiable_calls(shapes, device, peers, UNROLLED_STEPS),
    }
    for kind, make in kinds.items():
        for work, shapes in workloads(device).items():
            # Unrolling shows autograd's cost for each tensor, which matters only for a list on a GPU.
            if kind == "unrolled" and (len(shapes) == 1 or device == "cpu"):
                continue
            calls = make(shapes, device)
            # Autograd hides the kernels of a differentiable list, so images would differ by noise alone.
            if kind.startswith("in place") or len(shapes) == 1:
                calls.update({name: with_images(each, calls["diffadam"]) for name, each in others.items()})
            for row in measure(calls, device):
                times = (
                    f"{row['seconds'] * 1e3:9.3f} ms  (Python returns after {row['host_seconds'] * 1e3:.3f})"
                )
                print(f"{kind:20}{work:18}{row['who']:26}{times}", flush=True)
                yield {"kind": kind, "work": work, **row}
            del calls


def sweep() -> Iterator[dict[str, Any]]:
    """Times the in-place step on one tensor, from a size that fits the CPU's caches to one that does not."""
    print(f"{'elements':18}{'diffadam, ms':>14}{'torch fused':>14}{'speed-up':>10}{'of the minima':>15}")
    for work, (power, threads) in SWEEP.items():
        torch.set_num_threads(threads)
        calls = optimizer_calls([(2**power,)], "cpu", torch.float32, ["fused"])
        # The samples are many and short, so that on a busy machine most of them are undisturbed.
        ours, fused = measure(calls, "cpu", round_count=31, sample_seconds=0.003)
        times = f"{ours['seconds'] * 1e3:14.3f}{fused['seconds'] * 1e3:14.3f}"
        median, best = fused["seconds"] / ours["seconds"], min(fused["samples"]) / min(ours["samples"])
        print(f"{work:18}{times}{median:9.2f}x{best:14.2f}x", flush=True)
        yield from ({"kind": "sweep", "work": work, **row} for row in (ours, fused))


def judge(rows: list[dict[str, Any]], device: str, others: list[str]) -> Iterator[dict[str, Any]]:
    table = {(row["kind"], row["work"], row["who"]): row for row in rows}
    for where, kind, work, ours, peer, figure, target in TARGETS:
        if where == device and (kind, work, peer) in table:
            ratio = table[kind, work, peer][figure] / table[kind, work, ours][figure]
            yield {
                "name": f"{kind}, {work}: {figure} of {ours} against {peer}",
                "ratio": ratio,
                "target": target,
            }
    for name in others:
        own = [row for row in rows if row["who"] == name and "bfloat16" not in row["kind"]]
        ratio = min(table[row["kind"], row["work"], "diffadam"]["seconds"] / row["seconds"] for row in own)
        yield {
            "name": f"{name} against this build's, worst float32 case",
            "ratio": ratio,
            "target": IMAGE_TARGET,
        }


def hardware(device: str) -> str:
    if device == "cuda":
        return str(torch.cuda.get_device_name())
    facts = dict(re.findall(r"(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    model = facts.get("model name", platform.machine())
    if "cpu family" in facts:  # a virtual machine's name for its processor often omits the generation
        model += f" (family {facts['cpu family']}, model {facts['model']})"
    return f"{model}, {torch.get_num_threads()} threads, {torch.ops._diffadam.instruction_set()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--out", type=Path, default=Path(), help="the folder to write to")
    parser.add_argument(
        "--images",
        type=Path,
        nargs="+",
        default=[],
        help="unpacked wheels whose device images to time as well",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=list(PEERS),
        default=list(PEERS),
        help="the optional peers of the differentiable step; torch.compile takes minutes to compile",
    )
    parser.add_argument(
        "--sweep",
        action="store_true",
        help="time only the CPU's in-place step, on 2^18 to 2^24 elements and on one and two threads",
    )
    options = parser.parse_args()
    if options.sweep:
        if TORCH_RELEASE < (2, 4):
            parser.error("--sweep needs torch 2.4 or later, which has a fused AdamW for the CPU")
        options.device = "cpu"
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    if options.images and options.device == "cpu":
        parser.error("--images needs a GPU")
    try:
        others = {f"{each.variant} image": each for each in map(_images.images_below, options.images)}
    except RuntimeError as error:
        parser.error(str(error))
    options.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    rows = list(sweep() if options.sweep else run(options.device, others, options.peers))
    targets = list(judge(rows, options.device, list(others)))
    for target in targets:
        verdict = "met" if target["ratio"] >= target["target"] else "MISSED"
        print(f"{verdict:7}{target['ratio']:6.2f}x (target {target['target']:.2f}x)  {target['name']}")
    report = {
        "schema": 1,
        "hardware": hardware(options.device),
        "torch": str(torch.__version__),
        "diffadam": diffadam.build_info(),
        "rows": rows,
        "targets": targets,
    }
    print(f"{report['hardware']}, torch {report['torch']}")
    (options.out / "adam.json").write_text(json.dumps(report, indent=2) + "\n")
    if options.sweep:
        return
    if importlib.util.find_spec("matplotlib"):
        from adam_plot import plot

        plot(report, options.out / "adam.png")
    else:
        print("no plot: matplotlib is not installed")


if __name__ == "__main__":
    main()
