"""The fused normalization and activation, forward and backward, against plain torch."""

import pytest
import torch
from inplace_abn.functions import inplace_abn
from torch.nn import functional

EPSILON, SLOPE = 1e-5, 0.1
ACTIVATIONS = {
    "identity": lambda values: values,
    "leaky_relu": lambda values: functional.leaky_relu(values, SLOPE),
    "elu": lambda values: functional.elu(values, SLOPE),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_normalization_and_activation(device, training, activation):
    torch.manual_seed(0)
    images = torch.randn(4, 6, 9, 11).to(device).requires_grad_()
    # The backward pass inverts the forward one, which loses digits for a small weight or far down an ELU.
    weight, bias = ((torch.rand(6) / 2 + 0.5).to(device).requires_grad_() for _ in range(2))
    statistics = (torch.rand(2, 6) / 2 + 0.5).to(device)
    running, expected_running = statistics.clone(), statistics.clone()

    found = inplace_abn(images.clone(), weight, bias, *running, training, 0.1, EPSILON, activation, SLOPE)
    normal = functional.batch_norm(images, *expected_running, weight + EPSILON, bias, training, 0.1, EPSILON)
    expected = ACTIVATIONS[activation](normal)

    upstream, inputs = torch.randn_like(expected), (images, weight, bias)
    results = [(one, *torch.autograd.grad(one, inputs, upstream.clone())) for one in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(running, expected_running, rtol=1e-4, atol=1e-4)
