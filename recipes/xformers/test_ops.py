"""The 2:4 sparsity kernels, which are all that the wheel holds, and attention, against plain torch."""

import pytest
import torch
from xformers import _cpp_lib, ops
from xformers.ops import sp24

kernels = torch.ops.xformers
dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def distinct(rows, columns, dtype):
    """Fill each 4x4 tile with 1 to 16 in any order, so that no choice rests on a tie."""
    tiles = torch.rand(rows // 4, columns // 4, 16, device="cuda").argsort(-1) + 1
    return tiles.unflatten(-1, (4, 4)).transpose(1, 2).reshape(rows, columns).to(dtype)


def greedy_mask(matrix):
    """Keep each tile's values, largest first, while their row and their column have fewer than two."""
    tiles = matrix.detach().unfold(0, 4, 4).unfold(1, 4, 4)
    kept = torch.zeros_like(tiles, dtype=torch.bool)
    for value in range(16, 0, -1):
        kept |= (tiles == value) & (kept.sum(2, keepdim=True) < 2) & (kept.sum(3, keepdim=True) < 2)
    return kept.transpose(1, 2).reshape(matrix.shape)


def two_largest(matrix):
    groups = matrix.unflatten(1, (-1, 4))
    return (groups * (groups >= groups.topk(2).values[..., 1:])).flatten(1)


def test_the_library_loads():
    """The package only warns if it does not."""
    assert _cpp_lib._build_metadata.cuda_version
    assert kernels.sparse24_sparsify_both_ways


@dtypes
def test_sparsifying_both_ways(dtype):
    matrix = distinct(128, 256, dtype).requires_grad_()
    mask, upstream = greedy_mask(matrix), torch.randn_like(matrix)
    sparse = sp24.sparsify24(matrix, algo="largest_values_greedy", gradient=sp24.GRADIENT_DENSE)
    for packed, expected in (sparse.packed, matrix * mask), (sparse.packed_t, (matrix * mask).T):
        pairs = packed.unflatten(1, (-1, 2)).sort().values
        assert pairs.equal(expected.unflatten(1, (-1, 4)).sort().values[..., 2:])
    sparse.backward(upstream)
    assert matrix.grad.equal(upstream * mask)


@dtypes
def test_applying_a_pattern(dtype):
    matrix, other = distinct(128, 256, dtype), distinct(128, 256, dtype)
    pattern, expected = sp24.sparsify24(matrix, algo="largest_values_greedy"), other * greedy_mask(matrix)
    assert sp24.sparsify24_like(other, pattern, backend=sp24.BACKEND_DENSE).equal(expected)
    pairs = sp24.sparsify24_like(other, pattern).packed.unflatten(1, (-1, 2))
    assert pairs.sort().values.equal(expected.unflatten(1, (-1, 4)).sort().values[..., 2:])


def test_keeping_two_of_four():
    matrix = distinct(128, 256, torch.bfloat16)
    assert kernels.sparseNM_dense(matrix, "largest", 2, 4).equal(two_largest(matrix))


def test_attention():
    """Its kernels are torch's own, so this shows that the package can still call them."""
    inputs = [torch.randn(2, 128, 4, 64, device="cuda").half().requires_grad_() for _ in range(3)]
    query, key, value = (one.double().transpose(1, 2) for one in inputs)
    expected = ((query @ key.mT / 8).softmax(-1) @ value).transpose(1, 2).half()
    found, upstream = ops.memory_efficient_attention(*inputs), torch.randn_like(inputs[0])
    results = [(one, *torch.autograd.grad(one, inputs, upstream)) for one in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


def test_the_sparse_product_in_fp8():
    archs = _cpp_lib._build_metadata.build_env["TORCH_CUDA_ARCH_LIST"]
    if torch.cuda.get_device_capability() != (9, 0) or "9.0a" not in archs:
        pytest.skip("this kernel needs a Hopper GPU, and a build for arch 9.0a")
    # FP8 holds these whole numbers exactly.
    left = two_largest(distinct(512, 256, torch.float32))
    right = torch.randint(-2, 3, (1024, 256), device="cuda").float()
    packed, positions = kernels._sparse24_sm90_cutlass_compress(left.to(torch.float8_e4m3fn))
    found = kernels._sparse24_fp8_sm90_cutlass_gemm(packed, positions, right.to(torch.float8_e4m3fn).T)
    torch.testing.assert_close(found.double(), left.double() @ right.double().T, rtol=1e-2, atol=1)
