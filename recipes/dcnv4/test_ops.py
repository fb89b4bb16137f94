"""Both operators, forward and backward, against plain torch."""

import pytest
import torch
from DCNv4 import DCNv4Function, FlashDeformAttnFunction
from torch.nn import functional

# A block of threads must not span two images, which holds when each has a power of two of outputs.
BATCH, HEIGHT, WIDTH, GROUPS, CHANNELS = 2, 8, 16, 4, 16
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def between_pixels(high, *shape):
    """Draw coordinates that keep clear of whole numbers, where the gradient jumps."""
    return torch.randint(high, shape) + 0.1 + 0.8 * torch.rand(shape)


def leaves(dtype, *tensors):
    return [tensor.to("cuda", dtype).requires_grad_() for tensor in tensors]


def sample(images, points, weights):
    """Sum the weighted samples of BHWGC images at BQGK2 points, whose x and y run from 0 to 1."""
    images, points = images.permute(0, 3, 4, 1, 2).flatten(0, 1), points.transpose(1, 2).flatten(0, 1)
    samples = functional.grid_sample(images, 2 * points - 1, align_corners=False).unflatten(0, (BATCH, -1))
    return torch.einsum("bgcqk,bqgk->bqgc", samples, weights).flatten(2)


def assert_same(found, expected, *inputs):
    upstream, tolerance = torch.randn_like(found), 1e-4 if found.dtype == torch.float32 else 4e-3
    results = [(one, *torch.autograd.grad(one, inputs, upstream)) for one in (found, expected.to(found))]
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


@dtypes
def test_the_convolution(dtype):
    shape = (BATCH, HEIGHT, WIDTH, GROUPS)
    # Each group has nine offsets and then nine weights. A pixel's row is padded to a multiple of eight.
    rows = torch.cat([between_pixels(4, *shape, 18) - 2, torch.randn(*shape, 9)], -1).flatten(3)
    images, rows = leaves(dtype, torch.randn(*shape, CHANNELS).flatten(3), functional.pad(rows, (0, 4)))
    found = DCNv4Function.apply(images, rows, 3, 3, 1, 1, 1, 1, 1, 1, GROUPS, CHANNELS, 1.0, 256, 0)

    offsets, weights = rows.double()[..., :-4].reshape(BATCH, -1, GROUPS, 27).split([18, 9], -1)
    pixels = torch.cartesian_prod(torch.arange(HEIGHT), torch.arange(WIDTH)).flip(1)
    taps = torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2))
    points = offsets.unflatten(-1, (9, 2)) + (pixels[:, None, None] + taps + 0.5).to(offsets)
    points = points / points.new_tensor([WIDTH, HEIGHT])
    expected = sample(images.double().view(*shape, CHANNELS), points, weights)
    assert_same(found, expected.reshape(found.shape), images, rows)


@dtypes
@pytest.mark.parametrize("count", [4, 8])
def test_the_attention(dtype, count):
    sizes, shape = [(HEIGHT, WIDTH), (4, 4)], (BATCH, 64, GROUPS)
    areas = [height * width for height, width in sizes]
    # For a point outside its image, upstream's backward kernel reads shared memory that it never set.
    places = [
        torch.stack([(between_pixels(side - 1, *shape, count) + 0.5) / side for side in size[::-1]], -1)
        for size in sizes
    ]
    rows = torch.cat([torch.stack(places, 3).flatten(3), torch.randn(*shape, 2 * count)], -1)
    values, rows = leaves(dtype, torch.randn(BATCH, sum(areas), GROUPS, CHANNELS), rows)
    levels = [torch.tensor(one, device="cuda") for one in (sizes, [0, areas[0]])]
    found = FlashDeformAttnFunction.apply(values, *levels, rows, 64, count)

    points, scores = rows.double().split([4 * count, 2 * count], -1)
    points, weights = points.unflatten(-1, (2, count, 2)), scores.softmax(-1).unflatten(-1, (2, count))
    expected = sum(
        sample(images.unflatten(1, sizes[level]), points[:, :, :, level], weights[:, :, :, level])
        for level, images in enumerate(values.double().split(areas, 1))
    )
    assert_same(found, expected, values, rows)
