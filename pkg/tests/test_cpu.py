"""Results on the CPU depend on neither the threads nor the instruction set."""

import ctypes
import hashlib
import math
import os
import subprocess
import sys

import diffadam
import pytest
import torch
from diffadam._library import operators
from reference import DTYPES, fused_step, three_orders

INSTRUCTION_SETS = ["default", "avx2", "avx512"]


def fingerprint():
    """Hashes what every kernel makes of inputs that torch's own instruction set cannot affect."""
    digest = hashlib.sha256()
    ramp = (torch.arange(100_003) * 7919 % 1021 + 1).double() / 256
    for dtype in DTYPES:
        wide = torch.promote_types(dtype, torch.float32)
        point = [(ramp - 2).to(dtype), (1 - ramp).to(dtype), (ramp - 1).to(wide), ramp.to(wide), ramp[0]]
        point = [x.clone().requires_grad_() for x in point]
        orders = three_orders(fused_step, point, [ramp.flip(0)] * 4, weight_decay=0.1)
        point[0].grad = point[1].detach()
        diffadam.AdamW(point[:1], amsgrad=True).step()
        diffadam.AdamW(point[:1]).step()
        for tensor in [point[0], *(tensor for order in orders for tensor in order)]:
            digest.update(ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size()))
    return digest.hexdigest()


def test_the_number_of_threads_changes_nothing():
    threads = torch.get_num_threads()
    prints = set()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            prints.add(fingerprint())
    finally:
        torch.set_num_threads(threads)
    assert len(prints) == 1


@pytest.mark.parametrize("name", INSTRUCTION_SETS[:2])
def test_the_instruction_set_changes_nothing(name):
    if INSTRUCTION_SETS.index(name) >= INSTRUCTION_SETS.index(operators.instruction_set()):
        pytest.skip(f"this processor has nothing newer than {name} to compare it with")
    output = subprocess.check_output(
        [sys.executable, __file__], env={**os.environ, "ATEN_CPU_CAPABILITY": name}
    )
    assert output.decode().split() == [name, fingerprint()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("maximize", [False, True])
def test_the_plain_loop_gives_the_bits_of_the_general_one(dtype, maximize):
    """While its maximum is still zero, amsgrad takes the same step, but through the general loop."""
    limits = torch.finfo(dtype)
    edges = torch.tensor([0, limits.tiny / 4, limits.tiny, limits.max, math.inf, math.nan], dtype=dtype)
    edges = torch.cat([edges, -edges, torch.randn(12, dtype=dtype)])
    point = edges[torch.randint(len(edges), (4, 70_003))]
    # A NaN in the gradient ends the plain loop, so keep those to the middle of the second task.
    for part in (point[1, :40_000], point[1, 50_000:]):
        part[part.isnan()] = 1

    def bits_after_step(amsgrad):
        param, grad, first, second = (row.clone() for row in point)
        param.grad = grad
        optimizer = diffadam.AdamW([param], amsgrad=amsgrad, maximize=maximize)
        optimizer.state[param].update(
            step=torch.tensor(3.0), exp_avg=first, exp_avg_sq=second, max_exp_avg_sq=torch.zeros_like(param)
        )
        optimizer.step()
        return torch.stack([param, first, second]).view(torch.int32 if limits.bits == 32 else torch.int64)

    assert torch.equal(bits_after_step(amsgrad=False), bits_after_step(amsgrad=True))


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(operators.instruction_set(), fingerprint())
