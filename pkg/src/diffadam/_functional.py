"""The out-of-place, differentiable step."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import torch

from ._autograd import differentiable_step
from ._checkpoint import SCHEMA, check_schema
from ._launch import indices_by_device, outside_compiled_graphs, pick
from ._options import Hyper, check_betas, check_lr, check_non_negative, zero_moment


def init_state(params: Iterable[torch.Tensor]) -> dict[str, Any]:
    """Returns the state before the first `step`: a plain dict that `torch.save` can store."""
    params = _tensor_list("params", params)
    return {
        "schema": SCHEMA,
        "step": 0,
        "exp_avg": [zero_moment(param) for param in params],
        "exp_avg_sq": [zero_moment(param) for param in params],
    }


@outside_compiled_graphs
def step(
    params: Iterable[torch.Tensor],
    grads: Iterable[torch.Tensor | None],
    state: Mapping[str, Any],
    *,
    lr: float | torch.Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    eps_root: float = 0.0,
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = True,
) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """Takes one Adam step, and returns new parameters and a new state.

    The results can be differentiated twice with respect to `params`, `grads`, the moments in
    `state` and a tensor `lr`. A parameter whose gradient is None is passed on with its moments.
    The update is `lr * m / (sqrt(v + eps_root) + eps)`, for the bias-corrected moments m and v.
    """
    check_lr(lr)
    check_betas(betas)
    for name, value in (("eps", eps), ("eps_root", eps_root), ("weight_decay", weight_decay)):
        check_non_negative(name, value)
    hyper = Hyper(*betas, eps, eps_root, weight_decay, bool(decoupled_weight_decay), maximize=False)

    count = _step_count(state) + 1
    new_params = _tensor_list("params", params)
    gradients = _tensor_list("grads", grads, allow_none=True)
    firsts = _tensor_list("state['exp_avg']", state["exp_avg"])
    seconds = _tensor_list("state['exp_avg_sq']", state["exp_avg_sq"])
    if not len(new_params) == len(gradients) == len(firsts) == len(seconds):
        raise ValueError(
            f"got {len(new_params)} params, {len(gradients)} grads, and a state with {len(firsts)} "
            f"and {len(seconds)} moments. They must be equally many."
        )

    for indices in indices_by_device(new_params, gradients):
        inputs = []
        for items in (new_params, gradients, firsts, seconds):
            inputs += pick(items, indices)
        results = iter(differentiable_step(inputs, count, hyper, lr))
        for items in (new_params, firsts, seconds):
            for index, result in zip(indices, results):
                items[index] = result
    return new_params, {"schema": SCHEMA, "step": count, "exp_avg": firsts, "exp_avg_sq": seconds}


def _step_count(state: Mapping[str, Any]) -> int:
    keys = ("schema", "step", "exp_avg", "exp_avg_sq")
    if isinstance(state, Mapping):
        check_schema(state)
    if not isinstance(state, Mapping) or not all(key in state for key in keys):
        raise ValueError(f"state must be a dict with {', '.join(keys)}, as init_state returns.")
    count = state["step"]
    if not isinstance(count, int) or not 0 <= count < 2**62:
        raise ValueError(f"state['step'] must be an int, zero or more, not {count!r}.")
    return count


def _tensor_list(name: str, values: Iterable[Any], allow_none: bool = False) -> list[Any]:
    if isinstance(values, (torch.Tensor, Mapping)) or not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a list of tensors, not a {type(values).__name__}.")
    items = list(values)
    for kind in set(map(type, items)):
        if not issubclass(kind, torch.Tensor) and not (allow_none and kind is type(None)):
            raise TypeError(f"{name} must be a list of tensors, but holds a {kind.__name__}.")
    return items
