"""`check.py DEVICE`: compile old.cu, and compare each of its functions with its meaning."""

import itertools
import math
import sys
from pathlib import Path

import torch
from torch.utils.cpp_extension import load

old = load("old", [str(Path(__file__).with_name("old.cu"))], extra_ldflags=["-lcublas", "-lcusparse"])
device = sys.argv[1]
WIDE = (torch.float32, torch.float64)
TYPES = (*WIDE, torch.float16) if device == "cuda" else WIDE
M, N, K = 5, 3, 4


def stored(dtype, rows, columns, *batch):
    """Return column-major storage with a gap after each column, and the matrix that it holds."""
    memory = torch.randint(-4, 5, (*batch, columns, rows + 2), device=device).to(dtype)
    return memory, memory[..., :rows].mT


def strided_vector(dtype, size):
    return torch.randint(-4, 5, (size * 2,), device=device).to(dtype)[::2]


def check_products(function, types, *batch):
    for dtype, ta, tb, beta in itertools.product(types, "nt", "nt", (0, 3)):
        a, left = stored(dtype, *((M, K) if ta == "n" else (K, M)), *batch)
        b, right = stored(dtype, *((K, N) if tb == "n" else (N, K)), *batch)
        c, result = stored(dtype, M, N, *batch)
        gap = c[..., M:].clone()
        wanted = 2 * (left if ta == "n" else left.mT) @ (right if tb == "n" else right.mT) + beta * result
        if beta == 0:
            result.fill_(math.nan)  # BLAS does not read it then
        function(ta, tb, M, N, K, 2, a, b, beta, c)
        assert torch.equal(result, wanted) and torch.equal(c[..., M:], gap), (function, dtype, ta, tb)


def check_vectors():
    for dtype in WIDE:
        (a, matrix), x, y = stored(dtype, M, N), strided_vector(dtype, M), strided_vector(dtype, N)
        for trans, factor, given, result in (("n", matrix, y, x), ("t", matrix.T, x, y)):
            wanted = 2 * factor @ given + 3 * result
            old.gemv(trans, M, N, 2, a, given, 3, result)
            assert torch.equal(result, wanted)
        wanted = matrix + 2 * torch.outer(x, y)
        old.ger(M, N, 2, x, y, a)
        assert torch.equal(matrix, wanted)
        if device == "cpu":
            wanted = x[:N] + 2 * y
            old.axpy(2, y, x[:N])
            assert torch.equal(x[:N], wanted)
    for dtype in TYPES:
        x, y = strided_vector(dtype, M), strided_vector(dtype, M)
        assert old.dot(x, y) == (x * y).sum().item()


def check_numerics():
    for dtype, pair in itertools.product((*WIDE, torch.float16), ([0.75, 2], [-2.5, -2.5], [math.inf, 1])):
        a, b = given = torch.tensor(pair, dtype=dtype, device=device)
        limits = torch.finfo(dtype)
        special = {"min": limits.min, "max": limits.max, "lower_bound": -math.inf, "upper_bound": math.inf}
        for name, got in old.numerics(given).items():
            if name in special:
                wanted = special[name]
            elif name in ("lt", "le", "eq", "gt", "ge", "ne", "add", "sub", "mul", "div", "pow"):
                wanted = float(getattr(torch, name)(a, b))
            else:
                wanted = float(getattr(torch, name.replace("cinv", "reciprocal"))(a))
            torch.testing.assert_close(got, wanted, rtol=4 * limits.eps, atol=0, equal_nan=True, msg=name)
    zeros, ones = old.filled(given)
    assert (zeros.tolist(), zeros.dtype, zeros.device) == ([0, 0], given.dtype, given.device)
    assert (ones.tolist(), ones.dtype) == ([1, 1, 1], torch.uint8)
    assert old.rounded(7, 3) == [3, 9, 3, 7, 0]


def check_errors():
    texts = ["check 7", "2 is invalid: size 7", "error seven", "how != 3", "assert 7", "old.cu:"]
    for how, text in enumerate([*texts, "THCublasCheck", "THCusparseCheck"]):
        try:
            old.fail(how)
        except RuntimeError as error:
            assert text in str(error), error
        else:
            raise AssertionError(f"no error: {text}")
    old.fail(8)


def check_gpu():
    check_products(old.strided, TYPES, 3)
    check_products(old.listed, WIDE, 3)
    for width in (32, 8):
        assert torch.equal(*old.shuffles(width))
    x = torch.randint(-50, 50, (64,), device=device).float()
    assert old.sum_max_min(x).tolist() == [x.sum(), x.max(), x.min()]
    wanted = x.sort().values
    old.sort_in_place(x)
    assert torch.equal(x, wanted)
    stream, gpu = torch.cuda.current_stream().cuda_stream, torch.cuda.get_device_properties(0)
    assert stream and old.gpu_state() == [*[stream] * 4, gpu.major, gpu.multi_processor_count]
    before = torch.cuda.memory_allocated()
    address = old.allocate(4096)
    assert torch.cuda.memory_allocated() == before + 4096
    old.free(address)
    assert torch.cuda.memory_allocated() == before
    # On any other stream, the product would be ready before its factor.
    a, b, c = (torch.zeros(4, 4, device=device) for _ in range(3))
    torch.cuda._sleep(10**8)
    old.gemm("n", "n", 4, 4, 4, 1, a.fill_(1), b.fill_(1), 0, c)
    assert c.eq(4).all()


if device == "cuda":
    torch.cuda.set_stream(torch.cuda.Stream())
    check_gpu()
check_products(old.gemm, TYPES)
check_vectors()
check_numerics()
check_errors()
print(f"all is right on {device}")
