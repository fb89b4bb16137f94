"""The correlation, forward and backward, against plain torch."""

import pytest
import torch
from spatial_correlation_sampler import spatial_correlation_sample
from torch.nn import functional


def correlate(first, second, kernel, patch, stride, padding, dilation, patch_dilation):
    reach, (height, width) = patch // 2 * patch_dilation, first.shape[2:]
    padded, shifts = functional.pad(second, [reach] * 4), range(0, 2 * reach + 1, patch_dilation)
    products = [(first * padded[..., y : y + height, x : x + width]).sum(1) for y in shifts for x in shifts]
    window = first.new_ones(patch**2, 1, kernel, kernel)
    sums = functional.conv2d(torch.stack(products, 1), window, None, stride, padding, dilation, patch**2)
    return sums.unflatten(1, (patch, patch))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("settings", [(1, 9, 1, 0, 1, 1), (3, 5, 2, 1, 1, 2), (3, 3, 1, 2, 2, 1)], ids=str)
def test_correlation(device, dtype, settings):
    torch.manual_seed(0)
    images = [torch.randn(2, 40, 11, 14, device=device, dtype=dtype, requires_grad=True) for _ in range(2)]
    found = spatial_correlation_sample(*images, *settings)
    expected = correlate(*(image.double() for image in images), *settings).to(dtype)
    upstream = torch.randn_like(found)
    results = [(one, *torch.autograd.grad(one, images, upstream)) for one in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
