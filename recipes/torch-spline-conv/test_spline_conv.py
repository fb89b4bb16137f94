"""Each compiled operator, forward and backward, against its definition in plain torch."""

import pytest
import torch
from torch_spline_conv import spline_basis, spline_weighting

pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"])


def basis_of(pseudo, degree):
    knots = torch.full((pseudo.shape[1],), 5, device=pseudo.device)
    return spline_basis(pseudo, knots, torch.ones_like(knots, dtype=torch.uint8), degree)


def random(device, *shape):
    return torch.rand(*shape, dtype=torch.float64, device=device, requires_grad=True)


def test_a_linear_basis_interpolates_between_two_knots(device):
    basis, index = basis_of(torch.tensor([[0.0625], [0.625]], device=device), 1)
    assert basis.tolist() == [[0.75, 0.25], [0.5, 0.5]]
    assert index.tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_a_basis_sums_to_one_and_has_the_right_gradient(device, degree):
    torch.manual_seed(0)
    pseudo = random(device, 6, 2)
    torch.testing.assert_close(basis_of(pseudo, degree)[0].sum(1), pseudo.new_ones(6))
    assert torch.autograd.gradcheck(lambda points: basis_of(points, degree)[0], pseudo)


def test_weighting(device):
    torch.manual_seed(0)
    inputs = features, weight, basis = random(device, 40, 3), random(device, 25, 3, 4), random(device, 40, 4)
    index = torch.randint(25, (40, 4), device=device)
    found = spline_weighting(features, weight, basis, index)
    expected = torch.einsum("ei,esio,es->eo", features, weight[index], basis)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(result.square().sum(), inputs) for result in (found, expected))
    )
