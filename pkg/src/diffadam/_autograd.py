"""The autograd nodes: one for a step over a whole list, and one for each of its derivatives.

Tensors travel as one flat sequence: all the parameters, then all the gradients, and so on, in the
order of `slots_of` in launch.h. The learning rate, or its gradient, comes last.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch

from ._launch import Scalar, derivative
from ._options import Hyper

_inside_torch_func = getattr(torch._C, "_are_functorch_transforms_active", lambda: hasattr(torch, "func"))


class _Call:
    """One derivative of one step. Not a tuple, which torch.func would take apart."""

    def __init__(self, size: int, step: int, hyper: Hyper, lr: float) -> None:
        self.size = size
        self.step = step
        self.hyper = hyper
        self.lr = lr  # unless a tensor is passed
        self.order = 0
        self.wanted = [True] * (3 * size) + [False]

    def next_order(self, wanted: list[bool]) -> _Call:
        call = _Call(self.size, self.step, self.hyper, self.lr)
        call.order, call.wanted = self.order + 1, wanted
        return call


def _compute(*inputs: Any) -> tuple[Any, ...]:
    call, *tensors, lr, lr_tangent = inputs
    return tuple(
        derivative(
            call.order,
            tensors[: call.size],
            tensors[call.size :],
            call.wanted,
            step=call.step,
            hyper=call.hyper,
            lr=call.lr if lr is None else lr,
            lr_tangent=0.0 if lr_tangent is None else lr_tangent,
        )
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Keeps only the inputs. The kernels recompute the rest, which is faster than reading it."""
    del output
    ctx.call = inputs[0]
    ctx.save_for_backward(*inputs[1:])
    ctx.set_materialize_grads(False)


def _save_and_compute(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
    _save(ctx, inputs, None)
    return _compute(*inputs)


class _Node(torch.autograd.Function):
    # torch.func needs the first form, and torch 1 knows only the second.
    if hasattr(torch.autograd.Function, "setup_context"):
        forward = staticmethod(_compute)
        setup_context = staticmethod(_save)
    else:
        forward = staticmethod(_save_and_compute)


class AdamStep(_Node):
    @staticmethod
    def backward(ctx: Any, *outputs: Any) -> tuple[Any, ...]:
        call, size = ctx.call, ctx.call.size
        *point, lr, _ = ctx.saved_tensors
        cotangents = outputs[:-1]
        needed = ctx.needs_input_grad[1:]
        reached = [
            not (p is None and m is None and v is None)
            for p, m, v in zip(cotangents, cotangents[size:], cotangents[2 * size :])
        ]
        wanted = [need and reach for need, reach in zip(needed, [*reached * 4, True])]
        # With no decay, a parameter's gradient is its cotangent, and needs no memory of its own.
        passes_through = call.hyper.weight_decay == 0
        if passes_through:
            wanted[:size] = [False] * size
        results = _run(AdamGradient, call.next_order(wanted), *point, *cotangents, lr, None)
        if passes_through:
            results = (*(c if need else None for c, need in zip(cotangents[:size], needed)), *results[size:])
        return (None, *results, None)


class AdamGradient(_Node):
    @staticmethod
    def backward(ctx: Any, *outputs: Any) -> tuple[Any, ...]:
        *operands, lr, _ = ctx.saved_tensors
        *cotangents, lr_tangent = outputs
        call = ctx.call.next_order(list(ctx.needs_input_grad[1:-1]))
        return (None, *_run(AdamCurvature, call, *operands, *cotangents, lr, lr_tangent), None)


class AdamCurvature(_Node):
    @staticmethod
    def backward(ctx: Any, *outputs: Any) -> tuple[Any, ...]:
        raise NotImplementedError(
            "diffadam.step can be differentiated twice, and this is a third time. For a "
            "Hessian-vector product use torch.autograd.functional.vhp, as hvp takes three."
        )


def _run(node: Any, *inputs: Any) -> tuple[Any, ...]:
    # `apply` costs a microsecond for each tensor, even when it has nothing to record.
    if not torch.is_grad_enabled() and not _inside_torch_func():
        return _compute(*inputs)
    results: tuple[Any, ...] = node.apply(*inputs)
    return results


def differentiable_step(
    tensors: Sequence[torch.Tensor], step: int, hyper: Hyper, lr: Scalar
) -> tuple[torch.Tensor, ...]:
    """Maps parameters, gradients and both moments to new parameters and moments."""
    size = len(tensors) // 4
    if isinstance(lr, torch.Tensor):
        return _run(AdamStep, _Call(size, step, hyper, 0.0), *tensors, lr, None)[:-1]
    return _run(AdamStep, _Call(size, step, hyper, lr), *tensors, None, None)[:-1]
