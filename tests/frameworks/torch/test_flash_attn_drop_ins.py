import math

import pytest
import torch

import polykern as pk
from polykern.compat import paddle
from polykern.compat.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)


def random(device, *shapes, grad=False):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device).requires_grad_(grad) for shape in shapes]


def by_formula(q, k, v, causal=False, window=(-1, -1), top_left=False):
    """One sequence."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.shape[-1])
    ahead = (
        torch.arange(len(k)) - torch.arange(len(q))[:, None] - (0 if top_left else len(k) - len(q))
    )
    left, right = (math.inf if side < 0 else side for side in window)
    keep = ((ahead >= -left) & (ahead <= (0 if causal else right))).to(q.device)
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(~keep, -1e30).softmax(-1) * keep, v)


def assert_same_with_grads(got, expected, leaves):
    results = [(y, *torch.autograd.grad(y.sin().sum(), leaves)) for y in (got, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [(-1, -1), (5, 2)])
def test_flash_attn_func(causal, window, device):
    inputs = random(device, (2, 20, 4, 16), (2, 31, 2, 16), (2, 31, 2, 16), grad=True)
    expected = torch.stack([by_formula(*row, causal, window) for row in zip(*inputs, strict=True)])
    assert_same_with_grads(flash_attn_func(*inputs, 0.0, None, causal, window), expected, inputs)


def test_rows_without_keys_have_an_lse_of_plus_infinity(device):
    q, k = random(device, (1, 5, 2, 8), (1, 3, 2, 8))
    out, lse, mask = flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    ours = pk.attention(q, k, k, causal=True, return_lse=True)
    assert lse[..., :2].isposinf().all() and torch.equal(lse[..., 2:], ours.lse[..., 2:])
    assert torch.equal(out, ours.out) and mask.numel() == 0


def test_scale_softcap_and_slopes_reach_the_operator(device):
    qkv, slopes = random(device, (2, 20, 3, 4, 16), (4,))
    got = flash_attn_qkvpacked_func(qkv, 0.0, 0.3, False, (-1, -1), 2.0, slopes)
    assert torch.equal(
        got, pk.attention(*qkv.unbind(2), scale=0.3, softcap=2.0, alibi_slopes=slopes)
    )


def test_packed_sequences_in_both_libraries(device):
    q, k, v = inputs = random(device, (12, 4, 16), (30, 2, 16), (30, 2, 16), grad=True)
    offsets = torch.tensor([[0, 5, 12], [0, 20, 30]], dtype=torch.int32, device=device)
    pieces = [(q[:5], k[:20], v[:20]), (q[5:], k[20:], v[20:])]
    out, lse, _ = flash_attn_varlen_func(
        *inputs, *offsets, 7, 20, causal=True, return_attn_probs=True
    )
    assert lse.shape == (4, 12)
    unpadded, softmax = paddle.flash_attn_unpadded(*inputs, *offsets, 7, 20, 0.25, causal=True)
    assert softmax is None
    for got, top_left in ((out, False), (unpadded, True)):
        expected = torch.cat([by_formula(*piece, True, top_left=top_left) for piece in pieces])
        assert_same_with_grads(got, expected, inputs)


def rotated(x, cos, sin, positions, interleaved):
    cos, sin, y = cos[positions, None], sin[positions, None], x.clone()
    a, b = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(0, 4), slice(4, 8))
    y[..., a], y[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
    return y


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_cache_with_chosen_rows_padding_and_rotation(causal, interleaved, device):
    q, k, v, caches, (cos, sin) = random(
        device, (2, 3, 4, 16), (2, 3, 2, 16), (2, 3, 2, 16), (2, 4, 21, 2, 16), (2, 21, 4)
    )
    indices = torch.tensor([[18, 7], [3, 1], [0, 4]], dtype=torch.int32, device=device)
    expected_caches, expected = caches.clone(), []
    for b, (length, row, first) in enumerate(indices.T.tolist()):
        steps = torch.arange(3)
        expected_caches[0, row, length : length + 3] = rotated(
            k[b], cos, sin, length + steps, interleaved
        )
        expected_caches[1, row, length : length + 3] = v[b]
        query = rotated(q[b], cos, sin, length + steps * causal, interleaved)
        expected.append(by_formula(query, *expected_caches[:, row, first : length + 3], causal))
    out = flash_attn_with_kvcache(
        q, *caches, k, v, cos, sin, *indices, causal=causal, rotary_interleaved=interleaved
    )
    torch.testing.assert_close((out, caches), (torch.stack(expected), expected_caches))


@pytest.mark.parametrize("length", [None, 20])
def test_a_whole_or_paged_cache_with_one_length(length, device):
    q, caches = random(device, (2, 2, 4, 16), (2, 3, 32, 2, 16))
    expected = torch.stack([by_formula(q[b], *caches[:, b, :length]) for b in range(2)])
    out, lse = flash_attn_with_kvcache(q, *caches, cache_seqlens=length, return_softmax_lse=True)
    table = torch.arange(4, dtype=torch.int32, device=device).view(2, 2)
    paged = flash_attn_with_kvcache(
        q, *caches.view(2, 6, 16, 2, 16), cache_seqlens=length, block_table=table
    )
    torch.testing.assert_close((out, paged), (expected, expected))
    assert lse.shape == (2, 4, 2)
    ends = torch.arange(3, dtype=torch.int32, device=device)
    pages, offsets = caches.view(2, 6, 16, 2, 16), (2 * ends, (length or 32) * ends)
    packed = flash_attn_varlen_func(q.flatten(0, 1), *pages, *offsets, 2, 32, block_table=table)
    torch.testing.assert_close(packed, expected.flatten(0, 1))


def test_paddles_flag_moves_the_diagonal(device, monkeypatch):
    q, k = random(device, (1, 4, 2, 8), (1, 9, 2, 8))
    for version in "23":
        monkeypatch.setenv("FLAGS_flash_attn_version", version)
        out, _ = paddle.flash_attention(q, k, k, causal=True)
        torch.testing.assert_close(
            out[0], by_formula(q[0], k[0], k[0], True, top_left=version == "2")
        )


def test_paddles_dropout_follows_its_seed_and_training(device):
    (qkv,) = random(device, (1, 20, 4, 2, 8))

    def run(*pair, where=device, **options):
        seed = torch.tensor(pair, device=where)
        return paddle.flash_attn_qkvpacked(qkv, 0.5, fixed_seed_offset=seed, **options)[0]

    assert torch.equal(run(1, 2), run(1, 2, where="cpu"))
    assert not torch.equal(run(1, 2), run(1, 3)) and not torch.equal(run(1, 2), run(2, 2))
    expected = by_formula(qkv[0, :, :2].flatten(1, 2), qkv[0, :, 2], qkv[0, :, 3])
    torch.testing.assert_close(run(1, 2, training=False)[0], expected)


Q, INDEX = torch.ones(1, 16, 2, 8), torch.zeros(1, dtype=torch.int32)
REFUSED = [
    (
        NotImplementedError,
        "return_attn_probs",
        lambda: flash_attn_func(Q, Q, Q, 0.1, return_attn_probs=True),
    ),
    (
        ValueError,
        "block_table",
        lambda: flash_attn_varlen_func(Q, Q, Q, INDEX, INDEX, 1, 1, block_table=INDEX),
    ),
    (
        NotImplementedError,
        "return_softmax",
        lambda: paddle.flash_attention(Q, Q, Q, 0.1, True, True),
    ),
    (
        NotImplementedError,
        "rng_name",
        lambda: paddle.flash_attention(Q, Q, Q, 0.1, rng_name="local"),
    ),
    (ValueError, "qkv must", lambda: flash_attn_qkvpacked_func(Q)),
    (ValueError, "qkv must", lambda: paddle.flash_attn_qkvpacked(Q)),
    (
        TypeError,
        "fixed_seed_offset must",
        lambda: paddle.flash_attention(Q, Q, Q, fixed_seed_offset=INDEX),
    ),
    (ValueError, "cache_seqlens must", lambda: flash_attn_with_kvcache(Q, Q, Q, Q, Q)),
    (
        ValueError,
        "cache_leftpad must",
        lambda: flash_attn_with_kvcache(Q, Q, Q, cache_leftpad=INDEX[:0]),
    ),
    (TypeError, "k must", lambda: flash_attn_with_kvcache(Q, Q, Q, rotary_cos=Q, rotary_sin=Q)),
    (
        ValueError,
        "cache_batch_idx must",
        lambda: flash_attn_with_kvcache(Q, Q, Q, cache_batch_idx=INDEX, block_table=INDEX),
    ),
]


@pytest.mark.parametrize(("error", "text", "call"), REFUSED)
def test_what_is_lacking_or_wrong_is_named(error, text, call):
    with pytest.raises(error, match=text):
        call()


def test_the_packed_functions_take_a_tensor_as_the_window(device):
    (qkv,) = leaves = random(device, (2, 20, 3, 4, 16), grad=True)
    window, offsets = torch.tensor([5, 2]), torch.tensor([0, 20, 40], device=device)
    flat, options = qkv.flatten(0, 1), {"window_size": window}
    for attend in (
        lambda: flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **options),
        lambda: flash_attn_qkvpacked_func(qkv, window_size=tuple(window)),
        lambda: flash_attn_varlen_qkvpacked_func(flat, offsets, 20, **options),
        lambda: flash_attn_varlen_kvpacked_func(
            flat[:, 0], flat[:, 1:], offsets, offsets, 20, 20, **options
        ),
    ):
        expected = torch.stack([by_formula(*row.unbind(1), window=(5, 2)) for row in qkv])
        assert_same_with_grads(attend().view_as(expected), expected, leaves)


def test_kvcache_takes_any_number_of_slots_and_a_query_that_needs_a_gradient(device):
    q, k, cache = random(device, (2, 1, 2, 16), (2, 1, 2, 16), (3, 50, 2, 16))
    lengths, rows = torch.tensor([[49, 9], [2, 0]], device=device)
    k_cache, v_cache = cache.clone(), cache.clone()
    out = flash_attn_with_kvcache(
        q.requires_grad_(), k_cache, v_cache, k, k, cache_seqlens=lengths, cache_batch_idx=rows
    )
    assert not out.requires_grad and torch.equal(k_cache[rows, lengths], k[:, 0])
    for i, keys in enumerate((k_cache[2], k_cache[0, :10])):
        torch.testing.assert_close(out[i], by_formula(q[i], keys, keys))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_paddles_varlen_qkvpacked(padded, causal, device):
    (qkv,) = leaves = random(device, (27 if padded else 14, 4, 2, 16), grad=True)
    offsets = torch.tensor([0, 5, 5, 14], dtype=torch.int32, device=device)
    expected = qkv.new_zeros(len(qkv), 4, 16)
    for span in (slice(0, 5), slice(18, 27) if padded else slice(5, 14)):
        piece = qkv[span]
        expected[span] = by_formula(piece[:, :2].flatten(1, 2), piece[:, 2], piece[:, 3], causal)
    poisoned = torch.where(expected[:, :1, :1, None] == 0, torch.nan, qkv)
    got, _ = paddle.flash_attn_varlen_qkvpacked(
        poisoned, offsets, offsets, 9, 9, 0.25, causal=causal, varlen_padded=padded
    )
    assert_same_with_grads(got, expected, leaves)
