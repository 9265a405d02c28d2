import re

import numpy as np
import pytest
import torch

import polykern as pk


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def indices(*values):
    return torch.tensor(values)


def wkv_with(**changes):
    valid = {"time_decay": ones(4), "time_first": ones(4), "k": ones(2, 5, 4), "v": ones(2, 5, 4)}
    return lambda: pk.wkv(**valid | changes)


def packed_wkv(cu_seqlens, **changes):
    return wkv_with(k=ones(5, 4), v=ones(5, 4), cu_seqlens=cu_seqlens, **changes)


Q = ones(2, 5, 3, 8)


def rope_with(*xs, table=None, **options):
    tables = {} if table is None else {"cos": table, "sin": table}
    return lambda: pk.rope(*xs or [Q], **tables | options)


def dispatch_with(**changes):
    return lambda: pk.moe_dispatch(**{"x": ones(3, 8), "gates": ones(3, 4), "k": 2} | changes)


def permute_with(experts, num_experts=4):
    return lambda: pk.moe_permute(ones(2, 8), experts, num_experts)


def combine_with(**changes):
    valid = {"y": ones(4, 8), "weights": ones(2, 2), "rows": indices([0, 1], [3, -1])}
    return lambda: pk.moe_combine(**valid | changes)


def batch_norm_with(**changes):
    valid = {
        "x": ones(4, 8, 2),
        "running_mean": Q[0, 0, 0],
        "running_var": Q[0, 0, 1],
        "training": True,
    }
    return lambda: pk.batch_norm(**valid | changes)


def nms_with(**changes):
    valid = {
        "boxes": ones(2, 5, 4),
        "scores": ones(2, 3, 5),
        "score_threshold": 0,
        "iou_threshold": 0.5,
    }
    return lambda: pk.multiclass_nms(**valid | changes)


def kda_with(function=pk.kda, **changes):
    valid = {"q": Q, "k": Q, "v": ones(2, 5, 6, 4), "g": -ones(2, 5, 6, 8), "beta": ones(2, 5, 6)}
    return lambda: function(**valid | changes)


def decode_with(**changes):
    return kda_with(pk.kda_decode, **{"state": ones(2, 6, 8, 4)} | changes)


def attention_with(**changes):
    return lambda: pk.attention(**{"q": ones(2, 4, 6, 8), "k": Q, "v": Q} | changes)


def paged_with(**changes):
    caches = {"k_cache": ones(3, 16, 3, 8), "v_cache": ones(3, 16, 3, 8)}
    valid = {"q": Q, "cache_seqlens": indices(9, 20), "block_table": indices([0, -1], [1, 2])}
    return lambda: pk.attention_decode(**caches | valid | changes)


BAD_VALUES = [
    (attention_with(q=Q[0]), "attention: q must have shape [B,Sq,H,D], or [total,H,D] with"),
    (attention_with(k=Q[..., :4]), "attention: k must have shape [B,Sk,Hk,D] = [2, 5, 3, 8], got"),
    (attention_with(v=Q[:, :4]), "attention: v must have shape [B,Sk,Hk,Dv] = [2, 5, 3, 8], got"),
    (attention_with(q=ones(2, 4, 4, 8)), "attention: k must have a number of heads that divides"),
    (attention_with(v=ones(2, 5, 3, 257)), "attention: v must have a head size of at most 256"),
    (
        attention_with(mask=ones(5, 4)),
        "attention: mask must broadcast to [B,H,Sq,Sk] = [2, 6, 4, 5]",
    ),
    (
        attention_with(alibi_slopes=ones(6).requires_grad_()),
        "attention: alibi_slopes has no gradient",
    ),
    (attention_with(alibi_slopes=ones(3)), "attention: alibi_slopes must have shape [H] = [6]"),
    (attention_with(align="left"), "attention: align must be one of"),
    (attention_with(window=5), "attention: window must be (left, right), got 5"),
    (attention_with(dropout=1.0), "attention: dropout must be at least 0 and below 1, got 1"),
    (attention_with(softcap=-1.0), "attention: softcap must be finite and at least 0, got -1"),
    (attention_with(seed=indices(1, 2)), "attention: seed must hold one integer, got [2]"),
    (attention_with(valid=indices([0, 5], [0, 6])), "attention: valid must hold 0 <= first"),
    (attention_with(cu_seqlens_q=indices(0, 4)), "attention: cu_seqlens_k must be given with"),
    (paged_with(cache_seqlens=indices(17, 20)), "attention_decode: block_table must name one of"),
    (paged_with(cache_seqlens=indices(-1, 20)), "attention_decode: cache_seqlens must leave room"),
    (paged_with(block_table=None), "attention_decode: k_cache must have shape"),
    (paged_with(k=Q), "attention_decode: v must be given with k"),
    (
        paged_with(k=Q, v=Q, cache_seqlens=indices(9, 5), block_table=indices([1], [1])),
        "attention_decode: block_table must not make two new tokens share a slot of a page",
    ),
    (kda_with(g=ones(2, 5, 6, 8)), "kda: g must be at most 0 when gate is 'log'"),
    (decode_with(g=ones(2, 5, 6)), "kda_decode: g must be at most 0 when gate is 'log'"),
    (kda_with(q=Q[0]), "kda: q must have shape [B,T,H,K], or [total,H,K] with cu_seqlens, got"),
    (kda_with(k=Q[:, 1:]), "kda: k must have the shape of q, [2, 5, 3, 8], got [2, 4, 3, 8]"),
    (kda_with(v=ones(2, 5, 4, 4)), "kda: v must have a multiple of q's 3 heads, got 4"),
    (kda_with(v=ones(2, 6, 6, 4)), "kda: v must have shape [B,T,HV,V] = [2, 5, 6, 4], got"),
    (kda_with(v=ones(6), output_final_state=True), "kda: v must have shape [B,T,HV,V]"),
    (kda_with(v=ones(2, 5, 6, 257)), "kda: v must have a head size of at most 256, got 257"),
    (kda_with(g=Q), "kda: g must have shape [B,T,HV,K] = [2, 5, 6, 8], got [2, 5, 3, 8]"),
    (kda_with(g=ones(2, 5)), "kda: g must have shape [B,T,HV,K] or [B,T,HV], got [2, 5]"),
    (kda_with(beta=ones(2, 5, 3)), "kda: beta must have shape [B,T,HV] = [2, 5, 6], got"),
    (kda_with(gate="tanh"), "kda: gate must be one of ('log', 'softplus', 'sigmoid'), got 'tanh'"),
    (kda_with(A_log=ones(6)), "kda: A_log must be None when gate is 'log', got a tensor"),
    (kda_with(gate="softplus", A_log=ones(3, 1)), "kda: A_log must have shape [HV] = [6], got [3]"),
    (kda_with(gate="softplus", dt_bias=ones(6)), "kda: dt_bias must have shape [HV*K] = [48]"),
    (kda_with(gate="sigmoid"), "kda: lower_bound must be given when gate is 'sigmoid', got None"),
    (kda_with(gate="sigmoid", lower_bound=5), "kda: lower_bound must be finite and at most 0"),
    (kda_with(lower_bound=-5), "kda: lower_bound must be None unless gate is 'sigmoid', got -5"),
    (kda_with(scale=float("nan")), "kda: scale must be finite, got nan"),
    (kda_with(initial_state=ones(2, 6, 4, 8)), "kda: initial_state must have shape [N,HV,K,V]"),
    (kda_with(cu_seqlens=indices(0, 5)), "kda: q must be one packed row when cu_seqlens is given"),
    (decode_with(state=ones(3, 6, 8, 4)), "kda_decode: state must have shape [N,HV,K,V] = [2, 6"),
    (decode_with(state_indices=indices(0, 2)), "kda_decode: state_indices must be -1 or one of"),
    (decode_with(state_indices=indices(1, 1)), "kda_decode: state_indices must be distinct"),
    (decode_with(state_indices=indices(1)), "kda_decode: state_indices must have shape [N] = [2]"),
    (decode_with(state=ones(6, 8, 4).expand(2, 6, 8, 4)), "kda_decode: state is written"),
    (decode_with(v=ones(2, 5, 6, 4).requires_grad_()), "kda_decode: v has no gradient"),
    (
        wkv_with(k=ones(5, 4)),
        "wkv: k must have shape [B,T,C], or [total,C] with cu_seqlens, got [5, 4]",
    ),
    (wkv_with(v=ones(2, 6, 4)), "wkv: v must have the shape of k, [2, 5, 4], got [2, 6, 4]"),
    (wkv_with(time_decay=ones(3)), "wkv: time_decay must have shape [C] = [4], got [3]"),
    (wkv_with(time_first=ones(1, 4)), "wkv: time_first must have shape [C] = [4], got [1, 4]"),
    (
        wkv_with(state=ones(2, 4, 3)),
        "wkv: state must have shape [N,3,C] = [2, 3, 4], got [2, 4, 3]",
    ),
    (wkv_with(v=ones(*[1] * 7)), "wkv: v must have at most 6 dimensions, got 7"),
    (wkv_with(valid=indices([0, 5])), "wkv: valid must have shape [B,2] = [2, 2], got [1, 2]"),
    (
        wkv_with(valid=indices([0, 5], [3, 2])),
        "wkv: valid must hold 0 <= first <= end <= 5, got (3, 2) in row 1",
    ),
    (wkv_with(valid=indices([0, 6], [0, 2])), "got (0, 6) in row 0"),
    (wkv_with(valid=indices([-1, 2], [0, 2])), "got (-1, 2) in row 0"),
    (wkv_with(cu_seqlens=indices(0, 5)), "wkv: k must be one packed row when cu_seqlens is given"),
    (packed_wkv(indices(0, 5), valid=indices([0, 5])), "wkv: valid must be None when cu_seqlens"),
    (packed_wkv(indices(0)[:0]), "wkv: cu_seqlens must have shape [N+1] = [1], got [0]"),
    (packed_wkv(indices(1, 5)), "wkv: cu_seqlens must start at 0, got 1"),
    (packed_wkv(indices(0, 4, 3)), "wkv: cu_seqlens must never fall"),
    (packed_wkv(indices(0, 6)), "must stay within the 5 tokens, got 6"),
    (lambda: pk.rope(), "rope: xs must be one to three tensors, got 0"),
    (rope_with(Q, Q, Q, Q), "rope: xs must be one to three tensors, got 4"),
    (rope_with(ones(5, 8)), "rope: q must have shape [B,S,H,D] or [total,H,D], got [5, 8]"),
    (
        rope_with(Q, ones(2, 4, 1, 8)),
        "rope: k must have shape [B,S,H,D] = [2, 5, 1, 8], got [2, 4, 1, 8]",
    ),
    (rope_with(Q, Q, ones(5, 1, 8)), "rope: v must have shape [B,S,H,D], got [5, 1, 8]"),
    (rope_with(ones(2, 5, 3, 7)), "rope: q must have an even D unless rotary_dim is given, got 7"),
    (rope_with(rotary_dim=10), "rope: rotary_dim must be even and between 0 and D = 8, got 10"),
    (rope_with(rotary_dim=3), "rope: rotary_dim must be even"),
    (rope_with(base=0.0), "rope: base must be positive and finite, got 0"),
    (rope_with(base=float("nan")), "rope: base must be positive and finite"),
    (rope_with(cos=ones(5, 8)), "rope: sin must be given with cos, got None"),
    (rope_with(cos=ones(5, 8), sin=ones(6, 8)), "rope: sin must have the shape of cos"),
    (rope_with(table=ones(5, 4)), "rope: rotary_dim must be given when cos is not D = 8 wide"),
    (rope_with(table=ones(5, 3), rotary_dim=4), "rope: cos must be 4 or 2 wide"),
    (rope_with(table=ones(4, 8)), "rope: cos must have at least S = 5 rows, got [4, 8]"),
    (
        rope_with(table=ones(3, 5, 8)),
        "rope: cos must have shape [B,S,W] = [2, 5, 8], got [3, 5, 8]",
    ),
    (
        rope_with(table=ones(2, 5, 8), positions=torch.arange(5)),
        "rope: cos must have shape [L,W] when positions",
    ),
    (rope_with(positions=torch.arange(4)), "rope: positions must have shape [S] = [5], got [4]"),
    (
        rope_with(table=ones(5, 8), positions=torch.arange(1, 6)),
        "rope: positions must lie within the 5 rows of cos, got 5",
    ),
    (rope_with(table=ones(5, 8), positions=torch.arange(-1, 4)), "got -1 in row 0 at step 0"),
    (
        rope_with(Q[:1].expand(2, 5, 3, 8), inplace=True),
        "rope: q is written, so it must not overlap itself",
    ),
    (rope_with(Q, Q, inplace=True), "rope: q is written, so it must not share memory with k"),
    (rope_with(Q[:, :, :2], Q[:, :, 1:], inplace=True), "must not share memory with k"),
    (rope_with(table=Q[0, :, 0], inplace=True), "must not share memory with cos"),
    (
        rope_with(Q.clone().requires_grad_(), inplace=True),
        "rope: q is written in place, so it must not require a gradient",
    ),
    (rope_with(table=ones(5, 8).requires_grad_()), "rope: cos has no gradient"),
    (dispatch_with(x=ones(3)), "moe_dispatch: x must have shape [S,D], got [3]"),
    (
        dispatch_with(gates=ones(2, 4)),
        "moe_dispatch: gates must have shape [S,E] = [3, 4], got [2, 4]",
    ),
    (dispatch_with(gates=ones(3, 1025)), "moe_dispatch: gates must have"),
    (dispatch_with(k=5), "moe_dispatch: k must be between 1 and 4, got 5"),
    (dispatch_with(k=0), "moe_dispatch: k must be between 1 and"),
    (dispatch_with(capacity=-1), "moe_dispatch: capacity must be between 0 and"),
    (dispatch_with(bias=ones(3)), "moe_dispatch: bias must have shape [E] = [4], got [3]"),
    (dispatch_with(bias=ones(4).requires_grad_()), "moe_dispatch: bias has no gradient"),
    (permute_with(indices([0], [4])), "moe_permute: experts must"),
    (permute_with(indices([0], [-2])), "moe_permute: experts must"),
    (permute_with(indices([0])), "moe_permute: experts must have shape [S,k] = [2, 1], got [1, 1]"),
    (
        permute_with(indices([0], [0]), 0),
        "moe_permute: num_experts must be between 1 and 1024, got 0",
    ),
    (combine_with(rows=indices([0, 1], [4, -1])), "moe_combine: rows must"),
    (combine_with(rows=indices(0, 1)), "moe_combine: rows must have shape [S,k], got [2]"),
    (combine_with(weights=ones(2, 3)), "moe_combine: weights must have shape [S,k] = [2, 2]"),
    (batch_norm_with(x=ones(8)), "batch_norm: x must have shape [N,C] to [N,C,D,H,W]"),
    (batch_norm_with(x=ones(1, 8)), "batch_norm: x must have more than one value for each channel"),
    (batch_norm_with(channel_axis=3), "batch_norm: channel_axis must be between -3 and 2, got 3"),
    (batch_norm_with(weight=ones(7)), "batch_norm: weight must have shape [C] = [8], got [7]"),
    (batch_norm_with(running_var=None), "batch_norm: running_var must be given with running_mean"),
    (
        batch_norm_with(running_mean=None, running_var=None, training=False),
        "batch_norm: running_mean must be given in evaluation",
    ),
    (batch_norm_with(momentum=1.5), "batch_norm: momentum must be between 0 and 1, got 1.5"),
    (batch_norm_with(eps=-1.0), "batch_norm: eps must not be negative, got -1"),
    (
        batch_norm_with(running_var=Q[0, 0, 0]),
        "batch_norm: running_mean is written, so it must not share memory with running_var",
    ),
    (
        batch_norm_with(running_var=ones(1).expand(8)),
        "batch_norm: running_var is written, so it must not overlap itself",
    ),
    (
        batch_norm_with(running_var=ones(8).requires_grad_()),
        "batch_norm: running_var is written in place",
    ),
    (nms_with(scores=ones(3, 5)), "multiclass_nms: scores must have shape [N,C,M], got [3, 5]"),
    (
        nms_with(boxes=ones(2, 6, 4)),
        "multiclass_nms: boxes must have shape [N,M,4] = [2, 5, 4], got [2, 6, 4]",
    ),
    (nms_with(background=3), "multiclass_nms: background must be between 0 and 2, got 3"),
    (nms_with(pre_top_k=-1), "multiclass_nms: pre_top_k must be"),
    (nms_with(max_detections=-1), "multiclass_nms: max_detections must be between 0 and"),
    (nms_with(iou_threshold=float("nan")), "multiclass_nms: iou_threshold must be finite, got nan"),
    (nms_with(eta=-1.0), "multiclass_nms: eta must not be negative, got -1"),
    (nms_with(scores=ones(2, 3, 5).requires_grad_()), "multiclass_nms: scores has no gradient"),
]

BAD_TYPES = [
    (kda_with(v=ones(2, 5, 6, 4).half()), "kda: v must be float32 like q, got float16"),
    (kda_with(beta=None), "kda: beta must be a tensor, got None"),
    (kda_with(A_log=[0.0], gate="softplus"), "kda: A_log must be a torch tensor like q, got list"),
    (kda_with(scale="big"), "kda: scale must be a number, got 'big'"),
    (decode_with(state=ones(2, 6, 8, 4).half()), "kda_decode: state must be float32, got float16"),
    (
        wkv_with(k=[1.0]),
        "wkv: k must be a torch, Paddle or OneFlow tensor or a NumPy or CuPy array, got list",
    ),
    (
        wkv_with(v=np.ones((2, 5, 4), np.float32)),
        "wkv: v must be a torch tensor like k, got numpy.ndarray",
    ),
    (wkv_with(time_first=None), "wkv: time_first must be a tensor, got None"),
    (wkv_with(v=ones(2, 5, 4).half()), "wkv: v must be float32 like k, got float16"),
    (
        wkv_with(k=ones(2, 5, 4).int()),
        "wkv: k must be float32, float16 or bfloat16 (or float64 on the CPU), got int32",
    ),
    (wkv_with(k=ones(2, 5, 4).cfloat()), "wkv: k has dtype complex64, which no operator takes"),
    (wkv_with(v=ones(2, 5, 4).to_sparse()), "wkv: v must be a dense tensor"),
    (wkv_with(state=ones(2, 3, 4).half()), "wkv: state must be float32, got float16"),
    (wkv_with(valid=ones(2, 2)), "wkv: valid must be int32 or int64, got float32"),
    (packed_wkv([0, 5]), "wkv: cu_seqlens must be a torch tensor like k, got list"),
    (rope_with(Q, None), "rope: xs must all be tensors, got None"),
    (rope_with(Q, Q.half()), "rope: k must be float32 like q, got float16"),
    (rope_with(positions=ones(5)), "rope: positions must be int32 or int64, got float32"),
    (rope_with(rotary_dim=4.0), "rope: rotary_dim must be an int, got 4.0"),
    (rope_with(interleaved="yes"), "rope: interleaved must be a bool, got 'yes'"),
    (rope_with(base="big"), "rope: base must be a number, got 'big'"),
    (dispatch_with(k=2.0), "moe_dispatch: k must be an int, got 2.0"),
    (dispatch_with(gates=None), "moe_dispatch: gates must be a torch tensor like x, got None"),
    (dispatch_with(gates=[[1.0]]), "moe_dispatch: gates must be a torch tensor like x, got list"),
    (dispatch_with(gates=ones(3, 4).long()), "moe_dispatch: gates must be float32"),
    (permute_with(ones(2, 1)), "moe_permute: experts must be int32 or int64, got float32"),
    (combine_with(rows=ones(2, 2)), "moe_combine: rows must be int32 or int64, got float32"),
    (batch_norm_with(x=ones(4, 8).int()), "batch_norm: x must be float32"),
    (batch_norm_with(channel_axis=None), "batch_norm: channel_axis must be an int, got None"),
    (nms_with(boxes=ones(2, 5, 4).int()), "multiclass_nms: boxes must be float32"),
    (nms_with(score_threshold=None), "multiclass_nms: score_threshold must be a number, got None"),
]


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [
        pytest.param(error, call, message, id=message[:60])
        for error, table in ((ValueError, BAD_VALUES), (TypeError, BAD_TYPES))
        for call, message in table
    ],
)
def test_bad_input_is_named_and_nothing_is_written(error, call, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
    assert (Q == 1).all()


def test_a_bad_position_is_found_before_any_row_is_rotated_in_place():
    q, table = torch.randn(2, 5, 3, 8), torch.randn(5, 8)
    before = q.clone()
    with pytest.raises(ValueError, match="positions"):
        pk.rope(q, cos=table, sin=table, positions=indices(0, 1, 2, 3, 5), inplace=True)
    assert torch.equal(q, before)


@pytest.mark.parametrize(
    ("call_with", "name"),
    [
        (attention_with, "dropout"),
        (attention_with, "return_lse"),
        (batch_norm_with, "channel_axis"),
        (batch_norm_with, "training"),
        (dispatch_with, "capacity"),
        (dispatch_with, "k"),
        (kda_with, "output_final_state"),
        (nms_with, "max_detections"),
        (rope_with, "inplace"),
    ],
)
def test_a_tensor_in_an_options_place_is_named(call_with, name):
    message = f"{name} must be a single value, got a tensor of shape [3]"
    with pytest.raises(TypeError, match=re.escape(message)):
        call_with(**{name: indices(1, 1, 1)})()


def test_a_bad_flag_is_found_before_the_cache_is_written():
    cache = torch.zeros(3, 16, 3, 8)
    with pytest.raises(TypeError, match="attention_decode: return_lse"):
        paged_with(k_cache=cache, k=Q, v=Q, return_lse=ones(3))()
    assert not cache.any()


def test_a_tensor_of_one_element_serves_as_a_flag():
    assert attention_with(return_lse=torch.tensor(True))().lse.shape == (2, 6, 4)


X = ones(2, 5, 8)
LABELS = torch.zeros(2, 5, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pk.rms_norm(X, ones(7)), "rms_norm: weight"),
        (lambda: pk.rms_norm(X, eps=-1), "rms_norm: eps"),
        (lambda: pk.rms_norm(X, residual=X.half()), "rms_norm: residual"),
        (lambda: pk.rms_norm(X, gate=X, gate_activation="relu"), "rms_norm: gate_activation"),
        (lambda: pk.layer_norm(X, None, ones(2, 8)), "layer_norm: bias"),
        (lambda: pk.glu(ones(2, 7)), "glu: gate"),
        (lambda: pk.glu(X, X[0]), "glu: up"),
        (lambda: pk.causal_conv1d(X, ones(8, 9)), "causal_conv1d: weight"),
        (lambda: pk.causal_conv1d(X, ones(8, 4), initial_state=X), "causal_conv1d: initial_state"),
        (
            lambda: pk.causal_conv1d_decode(X, ones(8, 4), ones(2, 2, 8)),
            "causal_conv1d_decode: state",
        ),
        (lambda: pk.cross_entropy(X, LABELS + 8), "cross_entropy: labels"),
        (lambda: pk.cross_entropy(X, LABELS, label_smoothing=2), "cross_entropy: label_smoothing"),
        (lambda: pk.linear_cross_entropy(X, ones(9, 7), LABELS), "linear_cross_entropy: weight"),
        (rope_with(norm_weights=[ones(8), None]), "rope: norm_weights"),
        (rope_with(norm_weights=[None], inplace=True), "rope: inplace"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_rest_of_a_block_names_a_bad_argument(call, message):
    with pytest.raises((ValueError, TypeError), match=f"^{message} "):
        call()
