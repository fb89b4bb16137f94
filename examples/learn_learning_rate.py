"""Learns a learning rate by differentiating through ten Adam steps.

python examples/learn_learning_rate.py [DEVICE]
"""

import math
import sys

import diffadam
import torch


def loss_after_training(lr, train, held_out):
    """Fits a linear model from scratch. The result is a differentiable function of `lr`."""

    def loss(params, data):
        (weight, bias), (inputs, targets) = params, data
        return (inputs @ weight + bias - targets).square().mean()

    params = [torch.zeros(shape, device=lr.device, requires_grad=True) for shape in [(8,), ()]]
    state = diffadam.init_state(params)
    for _ in range(10):
        grads = torch.autograd.grad(loss(params, train), params, create_graph=True)
        params, state = diffadam.step(params, grads, state, lr=lr, betas=(0.5, 0.999))
    return loss(params, held_out)


def learn(device="cpu"):
    """Returns the learning rate and the held-out loss of each round."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2, 256, 8, generator=generator).to(device)
    train, held_out = zip(inputs, inputs @ torch.linspace(-2, 2, 8, device=device) + 1)

    log_lr = torch.tensor(math.log(1e-3), device=device, requires_grad=True)
    outer = diffadam.Adam([log_lr], lr=0.2, betas=(0.5, 0.9))
    history = []
    for _ in range(40):
        outer.zero_grad()
        lr = log_lr.exp()
        loss = loss_after_training(lr, train, held_out)
        loss.backward()
        outer.step()
        history.append((lr.item(), loss.item()))
    return history


if __name__ == "__main__":
    for lr, loss in learn(*sys.argv[1:])[::3]:
        print(f"lr {lr:.4f}  held-out loss {loss:.4f}")
