import numpy as np
import pytest
import torch

import polykern as pk
from helpers.common import arguments_of
from polykern._check.compare import relative_error
from polykern.ops.wkv import reference


def random_inputs(device, batch, length, channels, dtype=torch.float32):
    torch.manual_seed(0)
    decay, first = torch.rand(channels) * 7 - 6, torch.randn(channels)
    k, v = torch.randn(2, batch, length, channels, dtype=dtype)
    return [x.to(device).requires_grad_() for x in (decay, first, k, v)]


def assert_near(got, expected, tolerance=1e-5):
    for a, b in zip(got, expected, strict=True):
        a, b = (x.detach().double().cpu().numpy() for x in (a, b))
        assert relative_error(a, b) < tolerance


@pytest.mark.parametrize("cut", [0, 1, 64, 333, 700])
@pytest.mark.parametrize("key_shift", [0, 1e4])
def test_two_halves_chained_equal_one_call(device, memory, cut, key_shift):
    inputs = random_inputs(device, 3, 700, 40)
    decay, first, k, v = inputs
    k = k + key_shift
    grad_y = torch.randn_like(v)
    whole = pk.wkv(decay, first, k, v).y
    head, state = pk.wkv(decay, first, k[:, :cut], v[:, :cut])
    halves = torch.cat([head, pk.wkv(decay, first, k[:, cut:], v[:, cut:], state).y], 1)
    assert_near([halves], [whole])
    assert_near(
        *(torch.autograd.grad(y, inputs, grad_y, retain_graph=True) for y in (halves, whole))
    )


@pytest.mark.parametrize("spike", [0, 1e4, 1e8, 1e30])
def test_token_by_token_equals_one_call(device, spike):
    decay, first, k, v = (x.detach() for x in random_inputs(device, 2, 400, 24))
    k[:, 3] += spike
    state, steps = None, []
    for t in range(k.shape[1]):
        y, state = pk.wkv(decay, first, k[:, t : t + 1], v[:, t : t + 1], state)
        steps.append(y)
    assert_near([torch.cat(steps, 1)], [pk.wkv(decay, first, k, v).y])


def test_the_state_is_the_usual_a_b_and_p(driver):
    arguments = arguments_of("wkv-state", driver)
    _, expected = reference.wkv(**{name: driver.array(x) for name, x in arguments.items()})
    np.testing.assert_allclose(driver.array(pk.wkv(**arguments).state), expected, 1e-5, 1e-5)


def test_empty_sequences_hand_back_their_state_bit_for_bit(driver):
    arguments = arguments_of("wkv-packed and empty", driver)
    arguments["state"][0] = 0
    assert torch.equal(pk.wkv(**arguments).state, arguments["state"])
    del arguments["state"]
    empty = torch.tensor([0, 0, -1e38], device=driver.device)[:, None].expand(2, 3, 8)
    assert torch.equal(pk.wkv(**arguments).state, empty)


def test_a_nan_stays_in_its_own_sequence_and_channel(driver):
    arguments = arguments_of("wkv-packed in a row", driver, needs_grad=True)
    inputs = [arguments["k"], arguments["v"]]

    def results():
        y = pk.wkv(**arguments).y
        return y, *torch.autograd.grad(y, inputs, torch.ones_like(y))

    clean = results()
    with torch.no_grad():
        arguments["k"][0, 200, 3] = torch.nan
    elsewhere = torch.ones_like(clean[0], dtype=torch.bool)
    elsewhere[0, 128:400, 3] = False
    poisoned = results()
    assert poisoned[0][0, 200:400, 3].isnan().all()
    for a, b in zip(clean, poisoned, strict=True):
        assert torch.equal(a[elsewhere], b[elsewhere])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_parameters_get_half_gradients(device, memory, dtype):
    inputs = [x.detach().to(dtype).requires_grad_() for x in random_inputs(device, 2, 90, 20)]
    wide = [x.detach().float().requires_grad_() for x in inputs]
    y, state = pk.wkv(*inputs)
    grad_y = torch.randn_like(y)
    grads = torch.autograd.grad(y, inputs, grad_y)
    assert (y.dtype, state.dtype) == (dtype, torch.float32)
    assert [grad.dtype for grad in grads] == [dtype] * 4
    expected = torch.autograd.grad(pk.wkv(*wide).y, wide, grad_y.float())
    assert_near(grads, expected, 1e-2 if dtype == torch.bfloat16 else 2e-3)


def test_more_rows_than_a_grid_axis_holds(device):
    inputs = random_inputs(device, 70_000, 3, 2)
    y = pk.wkv(*inputs).y
    alone = pk.wkv(*inputs[:2], inputs[2][-5:], inputs[3][-5:]).y
    assert torch.equal(y[-5:], alone)
    grads = [torch.autograd.grad(x.square().sum(), inputs[2:]) for x in (y, alone)]
    assert_near(*([grad[-5:] for grad in pair] for pair in grads))


def test_a_very_long_sequence_is_as_exact_as_a_short_one(device):
    inputs = random_inputs(device, 1, 300_000, 16)
    inputs[0] = torch.linspace(-14, 0, 16, device=device).requires_grad_()
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    grad_y = torch.randn_like(inputs[2])
    y, exact_y = pk.wkv(*inputs).y, pk.wkv(*exact).y
    assert_near([y], [exact_y])
    assert_near(
        torch.autograd.grad(y, inputs, grad_y),
        torch.autograd.grad(exact_y, exact, grad_y.cpu().double()),
    )


@pytest.mark.parametrize("hidden", [1, 70, 600, 700])
def test_leading_keys_of_minus_infinity_give_zero_and_are_forgotten(device, memory, hidden):
    decay, first, k, v = inputs = random_inputs(device, 2, 700, 40)
    masked = k.masked_fill(torch.arange(700, device=device)[:, None] < hidden, -torch.inf)
    y, state = pk.wkv(decay, first, masked, v)
    rest, rest_state = pk.wkv(decay, first, k[:, hidden:], v[:, hidden:])
    assert not y[:, :hidden].any()
    assert_near([y[:, hidden:]], [rest])
    assert_near(*([pk.wkv(decay, first, k, v, x).y] for x in (state, rest_state)))
    assert_near(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (y, rest)))
