"""Times cases that are bound by diffadam's kernels, so that variants can be compared.

Writes JSON to $TORCHKILN_RESULT, or prints it. With $TORCHKILN_ARTIFACT, runs that build's images.
"""

import json
import os
import sys
import time
from pathlib import Path

import diffadam
import torch
from diffadam import _images
from torch.profiler import ProfilerActivity, profile

SAMPLES = 9
CALLS = 5  # in each sample


def update(device, dtype, size, count):
    params = [torch.randn(size // count, device=device).to(dtype).requires_grad_() for _ in range(count)]
    for param in params:
        param.grad = torch.randn_like(param)
    return diffadam.AdamW(params).step


def forward_and_backward(device, size):
    inputs = [torch.rand(size, device=device, requires_grad=True) for _ in range(4)]
    cotangents = [torch.randn(size, device=device) for _ in range(3)]
    state = {"schema": 1, "step": 3, "exp_avg": inputs[2:3], "exp_avg_sq": inputs[3:]}

    def call():
        params, new = diffadam.step(inputs[:1], inputs[1:2], state)
        torch.autograd.grad(params + new["exp_avg"] + new["exp_avg_sq"], inputs, cotangents)

    return call


def measure(call, on_gpu):
    def sample():
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / CALLS

    sample()
    seconds = [sample() for _ in range(SAMPLES)]
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        sample()
    kernels = {}
    for event in profiler.events():
        if event.name.startswith("diffadam_" if on_gpu else "_diffadam::"):
            kernels[event.name] = kernels.get(event.name, 0) + event.time_range.elapsed_us() / 1e6 / CALLS
    return {
        "seconds": seconds,
        "kernels": [{"name": name, "seconds": each} for name, each in kernels.items()],
    }


def main():
    artifact = os.environ.get("TORCHKILN_ARTIFACT")
    if artifact:
        try:
            _images.active = _images.images_below(Path(artifact))
        except RuntimeError as error:
            sys.exit(f"error: TORCHKILN_ARTIFACT: {error}")
        if not torch.cuda.is_available():
            sys.exit("error: TORCHKILN_ARTIFACT names device images to time, but torch sees no CUDA GPU.")
    on_gpu = torch.cuda.is_available() and bool(artifact or diffadam.build_info()["archs"])
    device, size = ("cuda", 2**26) if on_gpu else ("cpu", 2**22)
    cases = {
        "update float32": lambda: update(device, torch.float32, size, 1),
        "update bfloat16": lambda: update(device, torch.bfloat16, size, 1),
        "update float32, 16 tensors": lambda: update(device, torch.float32, size, 16),
        "forward and backward float32": lambda: forward_and_backward(device, size),
    }
    where = torch.cuda.get_device_name() if on_gpu else "cpu"
    rows = [{"name": name, "device": where, **measure(make(), on_gpu)} for name, make in cases.items()]
    text = json.dumps({"schema": 1, "cases": rows}, indent=2)
    if os.environ.get("TORCHKILN_RESULT"):
        Path(os.environ["TORCHKILN_RESULT"]).write_text(text + "\n")
    else:
        print(text)


if __name__ == "__main__":
    main()
