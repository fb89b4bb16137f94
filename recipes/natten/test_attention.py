"""Each compiled back end, forward and backward, against masked attention in plain torch."""

import functools

import natten
import pytest
import torch


def neighbours(length, window, dilation):
    """Tell which keys each query sees along one axis. A window at the edge moves inwards."""
    index = torch.arange(length)
    group, place = index % dilation, index // dilation
    start = (place - window // 2).clamp(0, length // dilation - window)[:, None]
    return (group[:, None] == group) & (place >= start) & (place < start + window)


def attend(query, key, value, mask):
    flat = [one.double().flatten(1, -3).transpose(1, 2) for one in (query, key, value)]
    scores = flat[0] @ flat[1].mT / query.shape[-1] ** 0.5
    weights = scores.masked_fill(~mask.to(query.device), -torch.inf).softmax(-1)
    return (weights @ flat[2]).transpose(1, 2).reshape(query.shape).to(query.dtype)


def inputs_for(backend, shape):
    if backend.startswith("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("this back end needs a Hopper GPU")
    torch.manual_seed(0)
    return [torch.randn(2, *shape, 2, 64, device="cuda").half().requires_grad_() for _ in range(3)]


def assert_same(found, expected, inputs):
    upstream = torch.randn_like(found)
    results = [(one, *torch.autograd.grad(one, inputs, upstream)) for one in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("backend", ["cutlass-fna", "hopper-fna"])
@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize(("shape", "window"), [((256,), 13), ((16, 32), 7), ((8, 8, 16), 3)], ids=str)
def test_neighborhood_attention(backend, dilation, shape, window):
    inputs, function = inputs_for(backend, shape), getattr(natten, f"na{len(shape)}d")
    mask = functools.reduce(torch.kron, [neighbours(length, window, dilation) for length in shape])
    found = function(*inputs, kernel_size=window, dilation=dilation, backend=backend)
    assert_same(found, attend(*inputs, mask), inputs)


@pytest.mark.parametrize("backend", ["cutlass-fmha", "hopper-fmha"])
def test_full_attention(backend):
    inputs, mask = inputs_for(backend, (256,)), torch.ones(256, 256, dtype=torch.bool)
    assert_same(natten.attention(*inputs, backend=backend), attend(*inputs, mask), inputs)
