"""A slow reference for torchsort's own tests, in place of the package that they import under this name.

Soft ranks and soft sorting are projections onto a permutahedron, which reduce to isotonic regression.
That is solved here by its min-max formula, so no algorithm is shared with the kernels under test.
"""

import torch


def soft_rank(values, regularization="l2", regularization_strength=1.0):
    ranks = _descending_ranks(values)
    ordered, order = (values / regularization_strength).sort(descending=True)
    weights = ranks if regularization == "l2" else ranks.log()
    projected = (ordered - _isotonic(ordered, weights, regularization)).gather(1, order.argsort())
    return projected if regularization == "l2" else projected.exp()


def soft_sort(values, regularization="l2", regularization_strength=1.0):
    ranks = _descending_ranks(values) / regularization_strength
    return _isotonic(ranks, (-values).sort(descending=True).values, regularization) - ranks


def _descending_ranks(values):
    return torch.arange(values.shape[1], 0, -1).to(values).expand_as(values)


def _isotonic(upper, lower, regularization):
    pool = torch.mean if regularization == "l2" else torch.logsumexp
    length = upper.shape[1]

    def level(start, stop):
        return pool(upper[:, start:stop], 1) - pool(lower[:, start:stop], 1)

    def highest(start, place):
        return torch.stack([level(start, stop) for stop in range(place + 1, length + 1)]).amax(0)

    fitted = [
        torch.stack([highest(start, place) for start in range(place + 1)]).amin(0) for place in range(length)
    ]
    return torch.stack(fitted, 1)
