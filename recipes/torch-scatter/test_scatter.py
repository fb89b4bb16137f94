"""Each compiled operator, forward and backward, against a loop in plain torch."""

import pytest
import torch
import torch_scatter

LENGTHS = [3, 1, 70, 2, 33]
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax}
pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"])


def segments(device):
    torch.manual_seed(0)
    lengths = torch.tensor(LENGTHS, device=device)
    index = torch.arange(len(LENGTHS), device=device).repeat_interleave(lengths)
    pointers = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return (
        torch.randn(sum(LENGTHS), 5, dtype=torch.float64, device=device, requires_grad=True),
        index,
        pointers,
    )


def assert_same(found, expected, source):
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(result, source, weights) for result in (found, expected))
    )


@pytest.mark.parametrize("operator", ["scatter", "segment_coo", "segment_csr"])
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_reduction(device, operator, reduce):
    source, index, pointers = segments(device)
    where = {"scatter": (index, 0), "segment_coo": (index,), "segment_csr": (pointers,)}[operator]
    found = getattr(torch_scatter, operator)(source, *where, reduce=reduce)
    assert_same(found, torch.stack([REDUCTIONS[reduce](part, 0) for part in source.split(LENGTHS)]), source)


@pytest.mark.parametrize("operator", ["gather_coo", "gather_csr"])
def test_gather(device, operator):
    source, index, pointers = segments(device)
    found = getattr(torch_scatter, operator)(
        source[: len(LENGTHS)], index if operator == "gather_coo" else pointers
    )
    assert_same(found, source[index], source)
