"""Results on the CPU depend on neither the threads nor the instruction set."""

import ctypes
import hashlib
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


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(operators.instruction_set(), fingerprint())
