"""Calls the operators, for tensors that are all on one device."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence, TypeVar, Union, cast

import torch

from . import _images
from ._library import operators
from ._options import Hyper

Scalar = Union[float, torch.Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])


def queue_for(device: torch.device) -> tuple[int, int]:
    """The loaded image and the current stream."""
    if device.type != "cuda":
        return 0, 0
    return _images.active.handle(device.index), torch.cuda.current_stream(device).cuda_stream


def indices_by_device(params: Sequence[torch.Tensor], grads: Sequence[Any]) -> list[Sequence[int]]:
    """The positions of the parameters that have a gradient, in one list for each device."""
    indices = [index for index, grad in enumerate(grads) if grad is not None]
    devices = [param.get_device() for param in params]  # plain ints, far cheaper than `.device`
    distinct = dict.fromkeys(devices)
    groups = [indices] if len(distinct) == 1 else [[i for i in indices if devices[i] == d] for d in distinct]
    return [group for group in groups if group]


def pick(items: list[Any], indices: Sequence[int]) -> list[Any]:
    return items if len(indices) == len(items) else [items[index] for index in indices]


def is_capturing(queue: tuple[int, int]) -> bool:
    # The default stream, which is also the CPU's placeholder, cannot be captured.
    return queue[1] != 0 and bool(operators.is_capturing(*queue))


def scalars_for(device: torch.device, scalars: Sequence[Scalar]) -> tuple[list[float], list[Any]]:
    """Splits scalars into numbers, and tensors that the kernel reads when it runs."""
    numbers, tensors = [], []
    for scalar in scalars:
        if isinstance(scalar, torch.Tensor) and scalar.is_cuda and device.type == "cuda":
            numbers.append(0.0)
            tensors.append(scalar.to(device, torch.promote_types(scalar.dtype, torch.float32)))
        else:
            numbers.append(float(scalar))
            tensors.append(None)
    return numbers, tensors


def derivative(
    order: int,
    params: Sequence[torch.Tensor],
    operands: Sequence[torch.Tensor | None],
    wanted: Sequence[bool],
    *,
    step: int,
    hyper: Hyper,
    lr: Scalar,
    lr_tangent: Scalar = 0.0,
) -> list[Any]:
    """See `derivative` in operators.cpp. The last result is the learning rate's gradient."""
    device = params[0].device
    scalars = scalars_for(device, (lr, lr_tangent, 1.0, 0.0))
    results: list[Any] = operators.derivative(
        params, operands, wanted, order, step, *scalars, *hyper, *queue_for(device)
    )
    if results[-1] is not None and isinstance(lr, torch.Tensor):
        results[-1] = results[-1].sum().to(lr.device, lr.dtype).reshape(lr.shape)
    return results


def outside_compiled_graphs(function: Function) -> Function:
    """Makes torch.compile call `function` as it is. Its kernels are already fused."""
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None)
    if is_compiling is None:
        return function

    # Not torch.compiler.disable(function) at once: that would import the compiler, for seconds.
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(function) if is_compiling() else function)(*args, **kwargs)

    return cast(Function, wrapper)
