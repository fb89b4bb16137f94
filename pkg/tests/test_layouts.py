"""Views, strides and sizes."""

import diffadam
import pytest
import torch
from reference import DTYPES, assert_same, copies, fused_step, random_point, random_weights, three_orders

SHAPE = (3, 5, 7, 11)
PADDING = 77.0


def laid_out(layout, values):
    """`values` as a view into a larger buffer, and that buffer."""
    size = values.numel()
    buffer = values.new_full((2 * size + 8,), PADDING)
    view = {
        "contiguous": lambda: buffer[:size].view(SHAPE),
        "unaligned": lambda: buffer[1 : size + 1].view(SHAPE),
        "channels_last": lambda: buffer[:size].view(3, 7, 11, 5).permute(0, 3, 1, 2),
        "reversed": lambda: buffer[:size].view(SHAPE[::-1]).permute(3, 2, 1, 0),
        "gaps": lambda: buffer[: 2 * size : 2].view(SHAPE),
    }[layout]()
    return view.copy_(values.detach()).detach().requires_grad_(), buffer


LAYOUTS = ["contiguous", "unaligned", "channels_last", "reversed", "gaps"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("param_layout", LAYOUTS)
def test_the_optimizer_ignores_layout_and_stays_in_bounds(device, dtype, param_layout):
    values, grad = torch.randn(2, *SHAPE).to(device, dtype)
    for other_layout in LAYOUTS:
        (plain,) = copies([values])
        param, buffer = laid_out(param_layout, values)
        plain.grad, param.grad = grad, laid_out(other_layout, grad)[0].detach()
        optimizer = diffadam.AdamW([plain, param], lr=0.1)
        optimizer.step()
        state = optimizer.state[param]
        state["exp_avg"] = laid_out(other_layout, state["exp_avg"])[0].detach()
        optimizer.step()
        assert_same([param, state["exp_avg"]], [plain, optimizer.state[plain]["exp_avg"]])
        assert (buffer == PADDING).sum() == buffer.numel() - param.numel()


@pytest.mark.parametrize("shift", range(len(LAYOUTS)))
def test_derivatives_ignore_layout(device, shift):
    *point, lr = random_point(device, torch.float32, [SHAPE])
    views = [laid_out(LAYOUTS[(i + shift) % len(LAYOUTS)], x)[0] for i, x in enumerate(point)]
    weights = random_weights(point)
    ours = three_orders(fused_step, [*views, lr], weights, weight_decay=0.1)
    plain = three_orders(fused_step, [*point, lr], weights, weight_decay=0.1)
    for got, expected in zip(ours, plain):
        assert_same(got[:4], expected[:4])


def test_results_keep_channels_last_and_accept_an_expanded_gradient(device):
    param = torch.zeros(SHAPE, device=device).contiguous(memory_format=torch.channels_last)
    grad = torch.ones((), device=device).expand(SHAPE)
    (new,), state = diffadam.step([param], [grad], diffadam.init_state([param]), lr=0.5)
    assert new.stride() == state["exp_avg"][0].stride() == param.stride()
    assert torch.allclose(new, param - 0.5)


@pytest.mark.large
def test_the_optimizer_past_2_to_the_31_elements(device):
    size = 2**31 + 1025
    param = torch.zeros(size, dtype=torch.bfloat16, device=device, requires_grad=True)
    param.grad = torch.ones_like(param)
    param.grad[2**31 :] = -1
    diffadam.Adam([param], lr=0.5).step()
    head, tail = param.detach().split(2**31)
    assert (head.min(), head.max(), tail.min(), tail.max()) == (-0.5, -0.5, 0.5, 0.5)


@pytest.mark.large
@pytest.mark.gpu
def test_the_backward_past_2_to_the_31_elements():
    size = 2**31 + 1025
    grad = torch.ones(size, dtype=torch.bfloat16, device="cuda")
    zeros = torch.zeros(size, device="cuda")
    lr = torch.tensor(0.5, dtype=torch.float64, device="cuda", requires_grad=True)
    state = {"schema": 1, "step": 0, "exp_avg": [zeros], "exp_avg_sq": [zeros]}
    (new,), _ = diffadam.step([grad], [grad], state, lr=lr)
    assert (new.min(), new.max()) == (0.5, 0.5)
    cotangent = torch.zeros_like(grad)
    cotangent[2**31 :] = 1
    new.backward(cotangent)
    assert lr.grad.item() == pytest.approx(-1025)
