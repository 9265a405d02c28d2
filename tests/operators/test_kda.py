import pytest
import torch

import polykern as pk
from helpers import locality
from helpers.common import arguments_of, case_named
from polykern._check.case import Case
from polykern._check.compare import measure
from polykern._check.drivers import TorchDriver
from polykern.ops.kda import cases as kda

TOKENS = ("q", "k", "v", "g", "beta")


def steps(arguments, begin, end):
    return arguments | {name: arguments[name][:, begin:end] for name in TOKENS}


@pytest.mark.parametrize(
    "name",
    [
        *("strong", "weak", "spans", "leaning keys", "twenty keys in turn", "one key 64 times"),
        *("one key and any queries", "nearly parallel keys", "a gate a head and one key"),
    ],
)
def test_bfloat16_outputs_and_their_gradients_are_within_6e_3(name, driver):
    errors = measure(case_named(f"kda-{name}"), "bfloat16", driver)
    assert max(errors.values()) <= 6e-3


def test_sums_that_cancel_keep_their_precision(driver):
    locality.check_sums_that_cancel_keep_their_precision(driver)


def test_two_halves_chained_equal_one_call(driver):
    arguments = arguments_of("kda-softplus", driver, needs_grad=True)
    inputs = [arguments[name] for name in kda.KDA.differentiable]
    whole = pk.kda(**arguments, output_final_state=True)
    first, state = pk.kda(**steps(arguments, 0, 21), output_final_state=True)
    rest = steps(arguments, 21, None) | {"initial_state": state}
    second, state = pk.kda(**rest, output_final_state=True)

    def with_grads(out, state):
        return out, state, *torch.autograd.grad(out.sin().sum() + state.sin().sum(), inputs)

    torch.testing.assert_close(
        with_grads(torch.cat([first, second], 1), state), with_grads(*whole), rtol=1e-4, atol=1e-4
    )


def test_prefill_and_decoding_equal_one_call(driver):
    arguments = arguments_of("kda-softplus", driver)
    out, final_state = pk.kda(**arguments, output_final_state=True)
    rows = torch.tensor([3, 1], device=driver.device)
    pool = torch.full((5, *final_state.shape[1:]), torch.nan, device=driver.device)
    pool[rows] = arguments.pop("initial_state")
    pieces = [
        pk.kda_decode(**steps(arguments, begin, end), state=pool, state_indices=rows)
        for begin, end in ((0, 40), (40, 41), (41, 42), (42, 50))
    ]
    torch.testing.assert_close((torch.cat(pieces, 1), pool[rows]), (out, final_state))
    assert pool[::2].isnan().all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_empty_sequence_hands_back_its_state_exactly(dtype, driver):
    arguments = arguments_of("kda-packed", driver, dtype)
    final_state = pk.kda(**arguments, output_final_state=True).final_state
    empty = arguments["cu_seqlens"].diff() == 0
    assert empty.any() and torch.equal(final_state[empty], arguments["initial_state"][empty])


def test_there_is_no_final_state_unless_asked_for(driver):
    assert pk.kda(**arguments_of("kda-plain", driver)).final_state is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gate_that_is_broadcast_equals_a_copy_of_it(dtype, driver):
    arguments = arguments_of("kda-a gate a head", driver, dtype, needs_grad=True)
    g = arguments.pop("g")[..., None].expand(-1, -1, -1, 32)
    outs = [pk.kda(**arguments, g=x).out for x in (g, g.contiguous())]
    grads = [torch.autograd.grad(out.sum(), g)[0] for out in outs]
    torch.testing.assert_close((outs[0], grads[0]), (outs[1], grads[1]), rtol=0, atol=0)


def test_a_gate_of_minus_infinity_forgets_any_state(driver):
    arguments = arguments_of("kda-plain", driver, "bfloat16")
    arguments["g"][:, 0] = -torch.inf
    after_huge = pk.kda(**arguments | {"initial_state": arguments["initial_state"] * 1e30}).out
    after_none = pk.kda(**arguments | {"initial_state": None}).out
    assert (after_huge - after_none).float().norm() < 6e-3 * after_none.float().norm()


@pytest.mark.parametrize("name", ["q", "v"])
def test_faint_tokens_before_loud_ones_keep_their_precision(name, driver):
    arguments = arguments_of("kda-plain", driver, "bfloat16") | {"initial_state": None}
    arguments[name][:, :32] *= 2**-30
    got = pk.kda(**arguments).out[:, :32].float()
    alone = pk.kda(**steps(arguments, 0, 32)).out.float()
    assert (got - alone).norm() < 6e-3 * alone.norm()


def test_nan_in_one_sequence_leaves_the_others_alone(driver):
    arguments = arguments_of("kda-plain", driver, "bfloat16")
    clean = pk.kda(**arguments).out
    arguments["v"][0, 50] = torch.nan
    out = pk.kda(**arguments).out
    assert out[0, 50:].isnan().all() and out[0, :48].isfinite().all()
    assert torch.equal(out[1], clean[1])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("per_head", [False, True])
def test_later_tokens_leave_earlier_outputs_alone(per_head, dtype, driver):
    locality.check_later_tokens_leave_earlier_outputs_alone(per_head, dtype, driver)


@pytest.mark.parametrize("case", locality.WIDE_RANGES, ids=str)
def test_each_output_is_right_for_its_own_size(case, driver):
    locality.check_each_output_is_right_for_its_own_size(case, driver)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_prompt_among_single_tokens_equals_two_calls(dtype, driver):
    build = kda.inputs(1, 205, cu_seqlens=(0, 1, 2, 202, 203, 204, 205, 205, 205))
    arguments = arguments_of(Case(kda.KDA, "mixed", build), driver, dtype)
    offsets, pool = arguments.pop("cu_seqlens"), arguments.pop("initial_state")
    apart = pool.clone()
    out = pk.kda_decode(**arguments, state=pool, cu_seqlens=offsets)
    prompt = pk.kda_decode(**steps(arguments, 2, 202), state=apart[2:3])
    singles = [0, 1, 202, 203, 204]
    rows = torch.tensor([0, 1, 3, 4, 5], device=driver.device)
    tokens = {name: arguments[name][0, singles, None] for name in TOKENS}
    others = pk.kda_decode(**arguments | tokens, state=apart, state_indices=rows)
    assert torch.equal(out[:, 2:202], prompt) and torch.equal(out[0, singles, None], others)
    assert torch.equal(pool, apart)


def test_rolling_back_to_a_draft_equals_never_taking_the_rest(driver):
    arguments = arguments_of("kda-softplus", driver)
    pool = torch.zeros(10, *arguments["initial_state"].shape[1:], device=driver.device)
    rows = torch.arange(10, device=driver.device).view(2, 5)
    expected = pk.kda(**arguments).out
    pool[rows[:, 0]] = arguments.pop("initial_state")
    drafts = steps(arguments, 0, 4)
    drafts["v"] = torch.cat([drafts["v"][:, :2], -drafts["v"][:, 2:]], 1)  # Two wrong guesses.
    pk.kda_decode(**drafts, state=pool, state_indices=rows[:, 0], draft_indices=rows[:, 1:])
    rest = pk.kda_decode(**steps(arguments, 2, None), state=pool, state_indices=rows[:, 2])
    torch.testing.assert_close(rest, expected[:, 2:])


@pytest.mark.parametrize(
    ("drafts", "message"),
    [
        ([[3], [4]], "must be -1 or one of the 4"),
        ([[2], [2]], "must be dis"),
        ([[1], [2]], "must be dis"),
    ],
)
def test_bad_draft_indices_are_named_and_nothing_is_written(drafts, message, cpu):
    q, pool = torch.ones(2, 1, 1, 8), torch.zeros(4, 1, 8, 8)
    indices = {"state_indices": torch.arange(2), "draft_indices": torch.tensor(drafts)}
    with pytest.raises(ValueError, match=f"draft_indices {message}"):
        pk.kda_decode(q, q, q, -q, q[..., 0], pool, **indices)
    assert not pool.any()


@pytest.mark.parametrize(
    ("tokens", "heads", "length", "dtype", "most"),
    [
        (8192, 96, None, torch.bfloat16, 11),
        (8192, 16, None, torch.bfloat16, 16),
        (16384, 16, 4, torch.bfloat16, 24),
        (16384, 16, 4, torch.float32, 32),
    ],
)
def test_forward_and_backward_take_a_small_multiple_of_the_memory_of_q(
    tokens, heads, length, dtype, most, gpu
):
    shape = (1, tokens, heads)
    q, k, v, g, grad = torch.randn(5, *shape, 128, dtype=dtype, device=gpu)
    inputs = [x.requires_grad_() for x in (q, k, v, g, torch.rand(shape, device=gpu))]
    offsets = length and torch.arange(0, tokens + 1, length, device=gpu)
    options = {"l2norm": True, "gate": "softplus", "A_log": q[0, 0, :, 0].detach()}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(pk.kda(*inputs, **options, cu_seqlens=offsets).out, inputs, grad)
    assert torch.cuda.max_memory_allocated() - before < most * q.nbytes


def test_gradcheck(cpu):
    case = Case(kda.KDA, "tiny", kda.inputs(2, 5, heads=(1, 2), sizes=(3, 2), gate="sigmoid"))
    arguments = arguments_of(case, TorchDriver(), "float64", needs_grad=True)
    names = kda.KDA.differentiable

    def run(*tensors):
        return pk.kda(**arguments | dict(zip(names, tensors, strict=True)), output_final_state=True)

    assert torch.autograd.gradcheck(run, [arguments[name] for name in names])


@pytest.mark.parametrize("gate_per_head", [False, True])
def test_few_heads_have_the_same_bits_however_threads_divide_them(gate_per_head, cpu):
    """Threads take heads, value columns or segments of tokens, by how many there are."""
    sizes = [(1, 40), (1, 40), (2, 136), (2,) if gate_per_head else (2, 40), (2,)]
    tokens = [torch.randn(1, 700, *size, requires_grad=True) for size in sizes]
    state, rate = (
        torch.randn(3, 2, 40, 136).requires_grad_(),
        torch.full((2,), -3.0).requires_grad_(),
    )
    options = {"l2norm": True, "gate": "softplus", "beta_sigmoid": True, "output_final_state": True}
    options |= {
        "initial_state": state,
        "A_log": rate,
        "cu_seqlens": torch.tensor([0, 129, 129, 700]),
    }
    results, before = [], torch.get_num_threads()
    for threads in (1, 2, 5, 24):
        torch.set_num_threads(threads)
        try:
            out, final = pk.kda(*tokens, **options)
            grads = torch.autograd.grad((out, final), [*tokens, state, rate], (tokens[2], state))
        finally:
            torch.set_num_threads(before)
        results.append((out, final, *grads))
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("later", [1e30, torch.nan])
def test_on_the_cpu_later_tokens_leave_earlier_outputs_alone(later, cpu):
    arguments = arguments_of("kda-softplus", TorchDriver())
    expected = pk.kda(**arguments).out
    for name in TOKENS:
        arguments[name][:, 21:] = later
    assert torch.equal(pk.kda(**arguments).out[:, :21], expected[:, :21])


def test_denormals_are_flushed_on_the_cpu_and_the_callers_mode_stays(cpu):
    """Arithmetic on them is many times slower, and over zeroed padding a state decays to them."""
    q = torch.zeros(1, 1, 1, 4)
    state = torch.full((1, 1, 4, 4), 1e-37)
    _, state = pk.kda(q, q, q, q - 5, q[..., 0], initial_state=state, output_final_state=True)
    assert not state.any()
    assert torch.tensor(1e-37) * 1e-3 > 0
