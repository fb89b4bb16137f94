"""Streams, threads, graphs and devices."""

from concurrent.futures import ThreadPoolExecutor

import diffadam
import pytest
import torch
from reference import (
    DTYPES,
    SHAPES,
    assert_close,
    assert_same,
    copies,
    fused_step,
    random_params,
    random_point,
    random_weights,
    share_random_grads,
    three_orders,
    train,
)

pytestmark = pytest.mark.gpu


def keep_the_stream_busy():
    torch.cuda._sleep(400_000_000)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_gpu_rounds_exactly_as_the_cpu_does(dtype):
    point = random_point("cpu", dtype, SHAPES)
    weights = random_weights(point)
    on_gpu = copies([x.cuda() for x in point])
    theirs = three_orders(fused_step, point, weights, weight_decay=0.1)
    ours = three_orders(fused_step, on_gpu, [weight.cuda() for weight in weights], weight_decay=0.1)
    for got, expected in zip(ours, theirs):
        assert_same(got[:-1], expected[:-1])  # the last is a sum, taken in another order
    params, gpu_params = point[: len(SHAPES)], on_gpu[: len(SHAPES)]
    train(5, diffadam.AdamW(params, lr=0.1), diffadam.AdamW(gpu_params, lr=0.1, capturable=True))
    assert_same(gpu_params, params)


def test_the_current_stream_is_used():
    param = torch.zeros(1025, device="cuda", requires_grad=True)
    param.grad = torch.zeros_like(param)
    optimizer = diffadam.Adam([param], lr=0.5, betas=(0.0, 0.0))
    optimizer.step()
    state = diffadam.init_state([param])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_the_stream_busy()
        param.grad.fill_(1)
        optimizer.step()
        (new,), _ = diffadam.step([param], [param.grad], state, lr=0.5)
    torch.cuda.synchronize()
    assert_close([param, new], [torch.full((1025,), -0.5), torch.full((1025,), -1.0)])


def test_a_step_never_waits_for_the_gpu():
    point = random_point("cuda", torch.float32, SHAPES)
    weights = random_weights(point)
    params = random_params("cuda")
    share_random_grads(params)
    plain, scaled = diffadam.AdamW(params), diffadam.AdamW(params, lr=point[-1].detach())
    scaled.grad_scale, scaled.found_inf = torch.ones((), device="cuda"), torch.zeros((), device="cuda")

    def work():
        plain.step()
        scaled.step()
        three_orders(fused_step, point, weights)

    work()  # the driver may wait while it loads kernels and allocates
    keep_the_stream_busy()
    busy = torch.cuda.current_stream().record_event()
    work()
    assert not busy.query()


def test_a_fresh_thread_can_step():
    params = random_params("cuda")
    twins = copies(params)
    ours, theirs = diffadam.AdamW(params, lr=0.1), diffadam.AdamW(twins, lr=0.1)
    train(1, ours, theirs)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ours.step).result()
    theirs.step()
    assert_same(params, twins)


def test_a_captured_step_counts_and_follows_the_learning_rate():
    params = random_params("cuda")
    twins = copies(params)
    lr = torch.tensor(0.1, device="cuda")
    ours, theirs = diffadam.AdamW(params, lr=lr, capturable=True), torch.optim.AdamW(twins, lr=0.1)
    train(1, ours, theirs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours.step()
    for rate in (0.1, 0.05, 0.2):
        lr.fill_(rate)
        theirs.param_groups[0]["lr"] = rate
        for param, twin in zip(params, twins):
            twin.grad.copy_(param.grad.normal_())
        graph.replay()
        theirs.step()
    assert_close(params, twins)
    assert ours.state[params[0]]["step"] == 4


def test_a_differentiable_step_can_be_captured():
    point = random_point("cuda", torch.float32, [(1025,), (3,)])

    def gradients(at):
        results = fused_step(*at)
        return torch.autograd.grad(results, at, [result.detach() for result in results])

    gradients(copies(point))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = gradients(point)
    for x in point:
        x.data.mul_(1.5)
    graph.replay()
    assert_same(captured, gradients(copies(point)))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("options", "steps", "message"),
    [
        ({}, 1, "capturable=True"),
        ({"capturable": True}, 0, "before capturing"),
        ({"capturable": True, "lr": torch.tensor(0.1)}, 1, "lr on the CPU"),
    ],
)
def test_a_capture_that_would_replay_wrongly_is_refused(options, steps, message):
    params = random_params("cuda")
    optimizer = diffadam.AdamW(params, **options)
    share_random_grads(params)
    train(steps, optimizer)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=message):
        optimizer.step()


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=pytest.mark.multi_gpu)])
def test_one_list_on_two_devices(other):
    params = [*random_params("cuda:0"), *random_params(other)]
    start, twins = copies(params), copies(params)
    lr = torch.tensor(0.125, device="cuda:0", requires_grad=True)
    train(1, diffadam.Adam(params, lr=lr.detach()), torch.optim.Adam(twins, lr=0.125))
    new, _ = diffadam.step(start, [param.grad for param in params], diffadam.init_state(start), lr=lr)
    assert_close(params, twins)
    assert_same(new, params)
    sum(param.sum().cpu() for param in new).backward()
    assert lr.grad.item() == pytest.approx(-sum(param.grad.sign().sum().item() for param in params), abs=0.5)
    assert torch.cuda.current_device() == 0


def test_a_gradient_on_another_device_is_refused():
    params = [torch.ones(2, device="cuda")]
    with pytest.raises(RuntimeError, match=r"the gradient must be.*on cpu"):
        diffadam.step(params, [torch.ones(2)], diffadam.init_state(params))
