"""The work that benchmarks/adam.py times: diffadam and each peer, as functions of no arguments."""

from __future__ import annotations

from typing import Any, Callable, Dict, List, Tuple

import diffadam
import torch

Shapes = List[Tuple[int, ...]]
Tensors = List[torch.Tensor]
Lists = List[Tensors]
Step = Callable[..., Lists]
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


def optimizer_calls(shapes: Shapes, device: str, dtype: torch.dtype, torch_options: list[str]) -> Calls:
    """All the optimizers work on the same parameters and gradients, each with its own state."""
    params = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    calls: Calls = {"diffadam": diffadam.AdamW(params).step}
    if device != "cpu":
        calls["diffadam capturable"] = diffadam.AdamW(params, capturable=True).step
    for option in torch_options:
        try:
            calls[f"torch {option}"] = torch.optim.AdamW(params, **{option: True}).step
        except (TypeError, RuntimeError):
            print(f"torch {torch.__version__} has no {option} AdamW on {device}")
    return calls


def in_place_calls(shapes: Shapes, device: str, dtype: torch.dtype = torch.float32) -> Calls:
    """Returns the optimizers' steps, and a copy of as many bytes as a step moves."""
    calls = optimizer_calls(shapes, device, dtype, ["fused", "foreach"])
    # A step reads the parameter, the gradient and two moments, and writes all but the gradient.
    moved = sum(torch.Size(shape).numel() for shape in shapes) * (3 * torch.finfo(dtype).bits // 8 + 4 * 4)
    source = torch.randn(moved // 2 // 4, device=device)
    target = torch.empty_like(source)
    calls["copy"] = lambda: target.copy_(source)
    return calls


def differentiable_calls(shapes: Shapes, device: str, peers: list[str], steps: int = 1) -> Calls:
    """Steps from the middle of an unrolled loop: all their inputs and results carry gradients."""
    # The parameters, both moments, and a list of gradients for each step.
    point = [
        [torch.rand(shape, device=device).add_(0.1).requires_grad_() for shape in shapes]
        for _ in range(3 + steps)
    ]
    cotangents = [[torch.randn(shape, device=device) for shape in shapes] for _ in range(3)]
    calls = {"diffadam": _forward_and_backward(_fused_step, point, cotangents)}
    if len(shapes) > 1:
        calls.update(_flat_calls(point, cotangents))
    calls["torch eager"] = _forward_and_backward(_eager_step, point, cotangents)
    for name in peers:
        try:
            call = _forward_and_backward(PEERS[name](), point, cotangents)
            call()
            calls[name] = call
        except Exception as error:  # whatever stops a peer is no reason to lose the other figures
            print(f"{name} does not run here: {error!r:.200}")
    if steps == 1:
        inputs, outputs = _joined(point), _joined(cotangents)
        idle = _NoWork.apply(*inputs)
        calls["autograd.grad alone"] = lambda: torch.autograd.grad(idle, inputs, outputs, retain_graph=True)
    return calls


def _flat_calls(point: Lists, cotangents: Lists) -> Calls:
    """A single step is also timed with what a model needs of it: views in the parameters' own shapes."""
    with torch.no_grad():
        _, unflatten = diffadam.flatten(point[0])
        flat_point = [[diffadam.flatten(tensors)[0][0].requires_grad_()] for tensors in point]
        flat_cotangents = [diffadam.flatten(tensors)[0] for tensors in cotangents]
    calls = {"diffadam flat": _forward_and_backward(_fused_step, flat_point, flat_cotangents)}

    def step_and_unflatten(*at: Tensors) -> Lists:
        params, *moments = _fused_step(*at)
        return [unflatten(params), *moments]

    if len(point) == 4:
        mixed = [cotangents[0], *flat_cotangents[1:]]
        calls["diffadam flat, unflatten"] = _forward_and_backward(step_and_unflatten, flat_point, mixed)
    return calls


def _joined(lists: Lists) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]


def _forward_and_backward(step: Step, point: Lists, cotangents: Lists) -> Callable[[], object]:
    inputs, outputs = _joined(point), _joined(cotangents)

    def call() -> object:
        params, firsts, seconds, *all_grads = point
        for grads in all_grads:
            params, firsts, seconds = step(params, grads, firsts, seconds)
        return torch.autograd.grad([*params, *firsts, *seconds], inputs, outputs)

    return call


def _fused_step(params: Tensors, grads: Tensors, firsts: Tensors, seconds: Tensors) -> Lists:
    state: dict[str, Any] = {"schema": 1, "step": STEP - 1, "exp_avg": firsts, "exp_avg_sq": seconds}
    new, state = diffadam.step(params, grads, state, lr=LR, betas=(BETA1, BETA2), eps=EPS)
    return [new, state["exp_avg"], state["exp_avg_sq"]]


def _eager_step(params: Tensors, grads: Tensors, firsts: Tensors, seconds: Tensors) -> Lists:
    results: Lists = [[], [], []]
    for p, g, m, v in zip(params, grads, firsts, seconds):
        m = BETA1 * m + (1 - BETA1) * g
        v = BETA2 * v + (1 - BETA2) * g * g
        results[0].append(p - LR * (m / (1 - BETA1**STEP)) / ((v / (1 - BETA2**STEP)).sqrt() + EPS))
        results[1].append(m)
        results[2].append(v)
    return results


def _torchopt() -> Step:
    """With its own kernels where it has them for this torch, and otherwise its plain operators."""
    import torchopt

    optimizer = torchopt.adam(LR, (BETA1, BETA2), EPS, use_accelerated_op=torchopt.accelerated_op_available())
    initial: list[Any] = []

    def step(params: Tensors, grads: Tensors, firsts: Tensors, seconds: Tensors) -> Lists:
        if not initial:
            initial.extend(optimizer.init(params))
        state = [each._replace(mu=firsts, nu=seconds) if hasattr(each, "mu") else each for each in initial]
        updates, state = optimizer.update(grads, tuple(state), inplace=False)
        (moments,) = (each for each in state if hasattr(each, "mu"))
        return [torchopt.apply_updates(params, updates, inplace=False), moments.mu, moments.nu]

    return step


PEERS = {"torch.compile": lambda: torch.compile(_eager_step, dynamic=False), "TorchOpt": _torchopt}


class _NoWork(torch.autograd.Function):
    """A node with a step's inputs and results, and no kernel: to time what the caller pays anyway."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.detach() for tensor in inputs[: len(inputs) // 4 * 3])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return cotangents + cotangents[: len(cotangents) // 3]
