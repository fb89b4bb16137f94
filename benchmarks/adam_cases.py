"""The work that benchmarks/adam.py times: diffadam and each peer, as functions of no arguments."""

from __future__ import annotations

from typing import Any, Callable, Dict, List, Tuple

import diffadam
import torch

Shapes = List[Tuple[int, ...]]
Calls = Dict[str, Callable[[], object]]

LR, BETA1, BETA2, EPS, STEP = 1e-3, 0.9, 0.999, 1e-8, 10


def gpt2_small() -> Shapes:
    width = 768
    norm: Shapes = [(width,), (width,)]
    block = [*norm, *norm]
    for inputs, outputs in [(1, 3), (1, 1), (1, 4), (4, 1)]:
        block += [(inputs * width, outputs * width), (outputs * width,)]
    return [(50257, width), (1024, width), *block * 12, *norm]


def resnet50() -> Shapes:
    def convolution(inputs: int, outputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            if block == 0:
                shapes += convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def workloads(device: str) -> dict[str, Shapes]:
    if device == "cpu":
        return {"one tensor, 16M": [(2**24,)], "ResNet-50": resnet50()}
    return {"one tensor, 134M": [(2**27,)], "GPT-2 small": gpt2_small(), "ResNet-50": resnet50()}


def in_place_calls(shapes: Shapes, device: str, dtype: torch.dtype = torch.float32) -> Calls:
    """All the optimizers work on the same parameters and gradients, each with its own state."""
    params = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    calls: Calls = {"diffadam": diffadam.AdamW(params).step}
    if device != "cpu":
        calls["diffadam capturable"] = diffadam.AdamW(params, capturable=True).step
    for option in ("fused", "foreach"):
        try:
            calls[f"torch {option}"] = torch.optim.AdamW(params, **{option: True}).step
        except (TypeError, RuntimeError):
            print(f"torch {torch.__version__} has no {option} AdamW on {device}")

    # A step reads the parameter, the gradient and two moments, and writes all but the gradient.
    moved = sum(param.numel() * (3 * param.element_size() + 4 * 4) for param in params)
    source = torch.randn(moved // 2 // 4, device=device)
    target = torch.empty_like(source)
    calls["copy"] = lambda: target.copy_(source)
    return calls


def differentiable_calls(shapes: Shapes, device: str) -> Calls:
    """A step from the middle of an unrolled loop: all its inputs and results carry gradients."""
    params, grads, firsts, seconds = (
        [torch.rand(shape, device=device).add_(0.1).requires_grad_() for shape in shapes] for _ in range(4)
    )
    inputs = params + grads + firsts + seconds
    cotangents = [torch.randn(shape, device=device) for shape in shapes * 3]

    def fused() -> object:
        state: dict[str, Any] = {"schema": 1, "step": STEP - 1, "exp_avg": firsts, "exp_avg_sq": seconds}
        new, state = diffadam.step(params, grads, state, lr=LR, betas=(BETA1, BETA2), eps=EPS)
        return torch.autograd.grad(new + state["exp_avg"] + state["exp_avg_sq"], inputs, cotangents)

    def eager() -> object:
        new, new_firsts, new_seconds = zip(*map(_eager_step, params, grads, firsts, seconds))
        return torch.autograd.grad(new + new_firsts + new_seconds, inputs, cotangents)

    idle = _NoWork.apply(*inputs)

    def nothing() -> object:
        return torch.autograd.grad(idle, inputs, cotangents, retain_graph=True)

    return {"diffadam": fused, "torch eager": eager, "autograd.grad alone": nothing}


class _NoWork(torch.autograd.Function):
    """A node with a step's inputs and results, and no kernel: to time what the caller pays anyway."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.detach() for tensor in inputs[len(inputs) // 4 :])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return cotangents[: len(cotangents) // 3] + cotangents


def _eager_step(
    p: torch.Tensor, g: torch.Tensor, m: torch.Tensor, v: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    m = BETA1 * m + (1 - BETA1) * g
    v = BETA2 * v + (1 - BETA2) * g * g
    return p - LR * (m / (1 - BETA1**STEP)) / ((v / (1 - BETA2**STEP)).sqrt() + EPS), m, v
