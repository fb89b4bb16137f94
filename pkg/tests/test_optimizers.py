"""Adam and AdamW against torch.optim's."""

import copy
import inspect

import diffadam
import pytest
import torch
from reference import DTYPES, assert_close, assert_same, copies, random_params, share_random_grads, train


def pair(name, params, **options):
    """Our optimizer, and torch's on a copy of the parameters."""
    theirs = getattr(torch.optim, name)
    for option in options.keys() - inspect.signature(theirs).parameters.keys():
        pytest.skip(f"torch {torch.__version__} has no {option} to compare with")
    return getattr(diffadam, name)(params, **options), theirs(copies(params), **options)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def assert_agree(ours, theirs):
    assert_close(params_of(ours), params_of(theirs))
    for a, b in zip(params_of(ours), params_of(theirs)):
        assert ours.state[a].keys() == theirs.state[b].keys()
        for key, value in ours.state[a].items():
            assert_close([value], [torch.as_tensor(theirs.state[b][key]).to(value.dtype)])


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_100_steps_match_adamw(device, dtype):
    optimizers = pair("AdamW", random_params(device, dtype), lr=1e-2)
    train(100, *optimizers)
    assert_agree(*optimizers)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1},
        {"amsgrad": True, "betas": (0.5, 0.6)},
        {"maximize": True, "weight_decay": 0.1},
        {"betas": (0.0, 0.0), "eps": 0.1},
        {"lr": 0.0},
    ],
    ids=str,
)
def test_options_match(device, name, options):
    optimizers = pair(name, random_params(device, torch.float64), **{"lr": 0.05, **options})
    train(6, *optimizers)
    assert_agree(*optimizers)


def test_adam_with_decoupled_decay_is_adamw(device):
    params = random_params(device)
    ours = diffadam.Adam(params, weight_decay=0.5, decoupled_weight_decay=True)
    theirs = torch.optim.AdamW(copies(params), weight_decay=0.5)
    train(3, ours, theirs)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_half_precision_is_the_float32_result_rounded(device, dtype):
    params = random_params(device, dtype)
    wide = copies(params, torch.float32)
    ours, theirs = (
        diffadam.AdamW(params, lr=0.05, amsgrad=True),
        torch.optim.AdamW(wide, lr=0.05, amsgrad=True),
    )
    for _ in range(5):
        train(1, ours, theirs)
        assert_close(params, wide, torch.finfo(dtype).eps * 0.51)
        for narrow, param in zip(params, wide):
            param.data.copy_(narrow)
    for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
        assert ours.state[params[-1]][key].dtype == torch.float32
        assert_close([ours.state[p][key] for p in params], [theirs.state[p][key] for p in wide])


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize("factor", [1.0, 0.75, 0.5, 2.0**-11, -1.25])
def test_every_half_value_converts_as_in_torch(device, dtype, factor):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).to(device)
    param = values.clone().requires_grad_()
    param.grad = torch.zeros_like(param)
    diffadam.AdamW([param], lr=1.0, weight_decay=1 - factor).step()
    expected = (values.float() * factor).to(dtype)
    torch.testing.assert_close(param.detach().float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_complex_parameters_are_pairs_of_reals(device):
    param = torch.randn(9, dtype=torch.complex64, device=device, requires_grad=True)
    (real,) = copies([torch.view_as_real(param)])
    param.grad = torch.randn_like(param).conj()
    real.grad = torch.view_as_real(param.grad.resolve_conj()).clone()
    diffadam.AdamW([param], lr=0.1).step()
    torch.optim.AdamW([real], lr=0.1).step()
    assert_close([torch.view_as_real(param)], [real])


def test_a_long_mixed_list_equals_one_optimizer_for_each(device):
    params = [random_params(device, DTYPES[i % 7 % 4], [(i * 37 % 2100,)])[0] for i in range(300)]
    singles = copies(params)
    share_random_grads(params, singles)
    diffadam.AdamW(params, lr=0.1, capturable=True).step()
    for single in singles:
        diffadam.AdamW([single], lr=0.1).step()
    assert_same(params, singles)


def test_groups_scheduler_and_a_group_added_later(device):
    ours = random_params(device)
    optimizers, schedulers = [], []
    for kind, params in ((diffadam.AdamW, ours), (torch.optim.AdamW, copies(ours))):
        optimizer = kind([{"params": params[:4]}, {"params": params[4:6], "weight_decay": 0.5}])
        optimizer.add_param_group({"params": params[6:], "amsgrad": True, "eps": 0.1})
        optimizers.append(optimizer)
        schedulers.append(torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2, 0.3], total_steps=10))
    for _ in range(8):
        train(1, *optimizers)
        for scheduler in schedulers:
            scheduler.step()
    assert_agree(*optimizers)


def test_a_parameter_with_no_gradient_keeps_its_own_count(device):
    optimizers = pair("AdamW", random_params(device, shapes=[(5,)] * 3), lr=0.1)
    for step in range(6):
        share_random_grads(*map(params_of, optimizers))
        for optimizer in optimizers:
            params_of(optimizer)[0].grad = None
            if step % 2 == 0:
                params_of(optimizer)[1].grad = None
            optimizer.step()
    assert [len(optimizer.state) for optimizer in optimizers] == [2, 2]
    assert_agree(*optimizers)


def test_closure_runs_with_gradients_on(device):
    (param,) = random_params(device, shapes=[(5,)])
    before = param.detach().clone()

    def closure():
        loss = param.sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert diffadam.Adam([param], lr=0.5).step(closure) == before.sum()
    assert_close([param], [before - 0.5])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_tensor_lr_is_read_at_each_step(device, dtype):
    params = random_params(device)
    for lr in (torch.tensor(0.5, dtype=dtype), torch.tensor([0.5], dtype=dtype, device=device)):
        ours, theirs = diffadam.AdamW(copies(params), lr=lr), torch.optim.AdamW(copies(params), lr=0.5)
        train(1, ours, theirs)
        lr.fill_(0.125)
        theirs.param_groups[0]["lr"] = 0.125
        train(1, ours, theirs)
        assert_agree(ours, theirs)


def test_an_infinite_mask_stays_infinite_and_nan_spreads(device):
    param = torch.tensor([-float("inf"), 1.0], device=device, requires_grad=True)
    param.grad = torch.tensor([0.0, float("nan")], device=device)
    diffadam.Adam([param], amsgrad=True).step()
    assert param[0] == -float("inf")
    assert param[1].isnan()


def test_autograd_notices_the_update(device):
    (param,) = random_params(device, shapes=[(3,)])
    loss = (param * param).sum()
    train(1, diffadam.Adam([param]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_deep_copy_goes_on_alike(device):
    first = diffadam.AdamW(random_params(device, torch.bfloat16), lr=0.1)
    train(2, first)
    second = copy.deepcopy(first)
    train(2, first, second)
    assert_same(params_of(first), params_of(second))


def test_the_scale_and_overflow_that_grad_scaler_leaves(device):
    ours, theirs = pair("AdamW", random_params(device), lr=0.1)
    ours.grad_scale = torch.tensor(1024.0, device=device)
    for overflow in (1.0, 0.0, 1.0, 0.0):
        ours.found_inf = torch.tensor(overflow, device=device)
        share_random_grads(params_of(ours), params_of(theirs))
        for param in params_of(ours):
            param.grad *= 1024
        ours.step()
        if not overflow:
            theirs.step()
            assert_same([p.grad for p in params_of(ours)], [p.grad for p in params_of(theirs)])
    assert_agree(ours, theirs)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(device, unscale_first):
    if device == "cpu" and not hasattr(torch, "GradScaler"):
        pytest.skip("GradScaler runs on the CPU from torch 2.3")
    optimizers = pair("AdamW", random_params(device, shapes=[(5,), (1025,)]), lr=0.1)
    for optimizer in optimizers:
        scaler = torch.amp.GradScaler(device) if hasattr(torch, "GradScaler") else torch.cuda.amp.GradScaler()
        for factor in (1.0, float("inf"), 2.0, 3.0):
            optimizer.zero_grad()
            scaler.scale(sum((p * p).sum() for p in params_of(optimizer)) * factor).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**15
    assert_agree(*optimizers)
