"""The few seconds that every built artifact must pass."""

import diffadam
import torch


def test_build_info_describes_a_build_for_this_torch():
    info = diffadam.build_info()
    assert set(info) == {"version", "variant", "torch", "cuda", "archs", "compiler"}
    assert info["torch"].split(".")[:2] == torch.__version__.split(".")[:2]
    assert bool(info["archs"]) == (info["variant"] != "cpu")


def test_optimizer_step_matches_torch():
    torch.manual_seed(0)
    ours = torch.randn(1025, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    ours.grad = torch.randn(1025)
    theirs.grad = ours.grad.clone()
    diffadam.AdamW([ours], lr=0.1).step()
    torch.optim.AdamW([theirs], lr=0.1).step()
    assert torch.allclose(ours, theirs, atol=1e-6)


def test_backward_reaches_the_learning_rate():
    params, grads = [torch.zeros(3)], [torch.tensor([1.0, 2.0, -3.0])]
    lr = torch.tensor(0.1, requires_grad=True)
    (new,), _ = diffadam.step(params, grads, diffadam.init_state(params), lr=lr)
    new.sum().backward()
    # The first step moves each element by lr, against the sign of its gradient.
    assert abs(lr.grad.item() + 1) < 1e-5
