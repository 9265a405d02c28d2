"""Offsets past 2^31. The last rows must equal a run of them alone."""

import pytest
import torch

import polykern as pk


def far_apart(rows, device):
    """The same rows at a stride of 2^30 elements. The gaps are never touched, so cost no RAM."""
    storage = torch.empty(2 * 2**30 + rows[0].numel(), dtype=rows.dtype, device=device)
    return storage.as_strided(rows.shape, (2**30, *rows.stride()[1:])).copy_(rows)


def test_three_rows_at_a_stride_of_2_to_the_30(device):
    x = torch.randn(3, 70, 2, 16, dtype=torch.bfloat16, device=device)
    spread = far_apart(x, device)
    decay, first = torch.randn(2, 32, device=device)
    for axes in ((0, 1), (1, 0)):
        k, far_k = (t.flatten(2).permute(*axes, 2).detach().requires_grad_() for t in (x, spread))
        y, far_y = (pk.wkv(decay, first, t, t).y for t in (k, far_k))
        assert torch.equal(far_y, y)
        assert torch.equal(
            *(torch.autograd.grad(a, b, b.detach())[0] for a, b in ((y, k), (far_y, far_k)))
        )
    assert torch.equal(pk.rope(spread, inplace=True), pk.rope(x))


def test_moe_batch_norm_and_nms_at_a_stride_of_2_to_the_30(device):
    x = torch.rand(3, 40, 40, dtype=torch.bfloat16, device=device)
    rows = torch.tensor([[2, 0], [-1, 1]], device=device)

    def results(x):
        x = x.detach().requires_grad_()
        ys = [
            pk.moe_dispatch(x[:, 0], x[:, 1], 2).y,
            pk.moe_combine(x[:, 0], None, rows),
            *(pk.batch_norm(x, None, None, training=True, channel_axis=axis) for axis in range(3)),
        ]
        grads = [torch.autograd.grad(y, x, y.detach().sin())[0] for y in ys[2:]]
        x = x.detach()
        return (
            *ys,
            *grads,
            *pk.multiclass_nms(x[..., :4], x, score_threshold=0.5, iou_threshold=0.5),
        )

    torch.testing.assert_close(results(far_apart(x, device)), results(x))


@pytest.mark.large
def test_rope_on_more_than_2_to_the_31_elements(gpu):
    x = torch.randn(262_208, 64, 128, dtype=torch.bfloat16, device=gpu)
    positions = torch.arange(len(x), device=gpu)
    assert torch.equal(pk.rope(x)[-70:], pk.rope(x[-70:], positions=positions[-70:]))


@pytest.mark.large
@pytest.mark.parametrize("packed", [False, True])
def test_wkv_on_more_than_2_to_the_31_elements(gpu, packed):
    rows, length, channels = 257, 1024, 8192
    decay, first = torch.randn(2, channels, device=gpu)
    k = torch.randn(rows, length, channels, dtype=torch.bfloat16, device=gpu)

    def last_row(k):
        k = k.detach().requires_grad_()
        offsets = torch.arange(len(k) + 1, device=gpu) * length if packed else None
        tokens = k.view(-1, channels) if packed else k
        y, state = pk.wkv(decay, first, tokens, tokens, cu_seqlens=offsets)
        (grad,) = torch.autograd.grad(y, k, tokens.detach())
        return y.view_as(k)[-1].clone(), state[-1].clone(), grad[-1].clone()

    torch.testing.assert_close(last_row(k), last_row(k[-1:]), rtol=0, atol=0)


@pytest.mark.large
@pytest.mark.parametrize("capacity", [None, 37_450])
def test_moe_on_more_than_2_to_the_31_elements(gpu, capacity):
    x = torch.randn(37_450, 7168, dtype=torch.bfloat16, device=gpu)
    gates = torch.randn(len(x), 9, device=gpu)

    def last_tokens(x, gates):
        inputs = [t.detach().requires_grad_() for t in (x, gates)]
        y, weights, rows, _, _ = pk.moe_dispatch(*inputs, 8, capacity=capacity and len(x))
        out = pk.moe_combine(y, weights, rows)
        return [t[-70:].clone() for t in (out, *torch.autograd.grad(out, inputs, x))]

    torch.testing.assert_close(
        last_tokens(x, gates), last_tokens(x[-70:], gates[-70:]), rtol=0, atol=0
    )


def test_experts_at_a_stride_of_2_to_the_30(device):
    x, gate_up, down = (
        torch.randn(3, *shape, dtype=torch.bfloat16, device=device) / 4
        for shape in ([40], [48, 40], [40, 24])
    )
    weights, experts = pk.moe_route(torch.randn(3, 3, device=device), 3)

    def results(*floats):
        x, *stacks = inputs = [t.detach().requires_grad_() for t in floats]
        out = pk.moe_experts(x, experts, weights, *stacks)
        return out, *torch.autograd.grad(out, inputs, x.detach())

    spread = (far_apart(t, device) for t in (x, gate_up, down))
    torch.testing.assert_close(results(*spread), results(x, gate_up, down), rtol=0, atol=0)


@pytest.mark.large
@pytest.mark.parametrize(("size", "width"), [(7168, 64), (64, 7168)])
def test_expert_rows_past_2_to_the_31_elements(gpu, size, width):
    x, gate_up, down = (
        torch.randn(shape, dtype=torch.bfloat16, device=gpu) / 8
        for shape in ((37_600, size), (9, 2 * width, size), (9, size, width))
    )
    weights, experts = pk.moe_route(torch.randn(len(x), 9, device=gpu), 8)

    def last_tokens(first):
        inputs = [t.detach().requires_grad_() for t in (x[first:], weights[first:], gate_up, down)]
        out = pk.moe_experts(inputs[0], experts[first:], *inputs[1:])[-70:]
        grads = torch.autograd.grad(out, inputs, x[-70:])
        return out, grads[0][-70:], grads[1][-70:], *grads[2:]

    for got, expected in zip(last_tokens(0), last_tokens(-70), strict=True):
        assert (got - expected).float().norm() < 5e-3 * expected.float().norm()


@pytest.mark.large
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_batch_norm_on_more_than_2_to_the_31_elements(gpu, axis):
    x = torch.randn(1030, 1032, 2048, dtype=torch.float16, device=gpu)

    def last_channels(x):
        x = x.detach().requires_grad_()
        y = pk.batch_norm(x, None, None, training=True, channel_axis=axis)
        (grad,) = torch.autograd.grad(y, x, x.detach().abs())
        return [t.narrow(axis, -8, 8).clone() for t in (y, grad)]

    torch.testing.assert_close(last_channels(x), last_channels(x.narrow(axis, -8, 8).contiguous()))


def kda_and_grads(q, g, **options):
    inputs = [x.detach().requires_grad_() for x in (q, g)]
    q, g = inputs
    gates = {"gate": "sigmoid", "lower_bound": -1, "beta_sigmoid": True}
    out, state = pk.kda(
        q, g, q, g, g[..., 0], l2norm=True, output_final_state=True, **gates, **options
    )
    return out, state, *torch.autograd.grad(out, inputs, g.detach())


def test_kda_at_a_stride_of_2_to_the_30(device):
    x = torch.randn(3, 3, 3, 32, dtype=torch.bfloat16, device=device)
    spread = far_apart(x, device)
    for axis in range(3):
        near, far = (t.transpose(0, axis) for t in (x, spread))
        results = [kda_and_grads(t[..., :16], t[..., 16:]) for t in (near, far)]
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.large
def test_kda_on_more_than_2_to_the_31_elements(gpu):
    tokens = torch.randn(262_208, 64, 128, dtype=torch.bfloat16, device=gpu, requires_grad=True)

    def last_sequence(x):
        offsets = torch.tensor([0, len(x) - 70, len(x)], device=gpu)
        inputs = (x, x, x, -x[..., 1].abs(), x[..., 0].sigmoid() / 2)
        out = pk.kda(*inputs, l2norm=True, cu_seqlens=offsets).out
        return [t[-70:].clone() for t in (out, *torch.autograd.grad(out, x, x.detach()))]

    torch.testing.assert_close(last_sequence(tokens), last_sequence(tokens[-70:]), rtol=0, atol=0)


@pytest.mark.large
@pytest.mark.parametrize("length", [1, 20])
def test_kda_on_2050_sequences_of_32_heads(gpu, length):
    q, g = torch.randn(2, 2050, length, 32, 64, dtype=torch.bfloat16, device=gpu)
    last = [x[-2:] for x in kda_and_grads(q, g)]
    torch.testing.assert_close(last, list(kda_and_grads(q[-2:], g[-2:])), rtol=0, atol=0)


def attention_and_grads(x, **options):
    x = x.detach().requires_grad_()
    out = pk.attention(
        x, x[..., ::2, :], x[..., 1::2, :], causal=True, deterministic=True, **options
    )
    return out, *torch.autograd.grad(out, x, x.detach())


def test_attention_at_a_stride_of_2_to_the_30(device):
    x = torch.randn(3, 70, 4, 32, dtype=torch.bfloat16, device=device)
    spread = far_apart(x, device)
    for axis in range(2):
        results = [attention_and_grads(t.transpose(0, axis)) for t in (x, spread)]
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.large
@pytest.mark.parametrize("softcap", [0, 20])
def test_attention_on_more_than_2_to_the_31_elements(gpu, softcap):
    x = torch.randn(262_208, 64, 128, dtype=torch.bfloat16, device=gpu)
    offsets = torch.tensor([0, len(x) - 300, len(x)], device=gpu)
    options = {"window": (200, 0), "softcap": softcap}
    whole = attention_and_grads(x, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **options)
    alone = attention_and_grads(x[None, -300:], **options)
    torch.testing.assert_close([t[None, -300:] for t in whole], list(alone), rtol=0.02, atol=0.02)


@pytest.mark.large
def test_decoding_from_a_cache_of_more_than_2_to_the_31_elements(gpu):
    cache = torch.randn(2050, 260, 32, 128, dtype=torch.bfloat16, device=gpu)
    q, lengths = cache[:, :1].clone(), torch.full((len(cache),), 260, device=gpu)
    alone = pk.attention_decode(q[-2:], cache[-2:], cache[-2:].clone(), lengths[-2:])
    torch.testing.assert_close(
        pk.attention_decode(q, cache, cache.clone(), lengths)[-2:], alone, rtol=0.02, atol=0.02
    )


def test_linears_at_a_stride_of_2_to_the_30(device):
    x = torch.randn(3, 30, 64, dtype=torch.bfloat16, device=device)
    weight = pk.quantize_weight(x[0])

    def results(x):
        linears = [
            f(t, *weight) for f in (pk.a8w8_linear, pk.weight_only_linear) for t in (x, x[:, 0])
        ]
        return (
            *pk.quantize(x),
            *linears,
            pk.matmul(x[:, 0], x[:, 1].T),
            pk.matmul(x[:, 0].T, x[:, 1]),
        )

    torch.testing.assert_close(results(far_apart(x, device)), results(x), rtol=0, atol=0)


@pytest.mark.large
@pytest.mark.parametrize("kernel", ["gpu_hopper", "gpu_ampere", "gpu_portable"])
@pytest.mark.parametrize(
    ("rows", "columns", "terms"), [(32769, 65536, 64), (32769, 70, 65536), (70, 32769, 65536)]
)
def test_products_of_more_than_2_to_the_31_elements(gpu, kernel, rows, columns, terms):
    if kernel == "gpu_hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper")
    x, weight = (
        torch.randn(count, terms, dtype=torch.bfloat16, device=gpu) for count in (rows, columns)
    )

    def last_corner(x, weight):
        quantized = pk.quantize_weight(weight)
        with pk.use_kernel(kernel):
            results = [pk.a8w8_linear(x, *quantized)[-70:, -70:].float()]
            if kernel != "gpu_ampere":
                results.append(pk.weight_only_linear(x, *quantized)[-70:, -70:].float())
                results.append(pk.matmul(x, weight.T)[-70:, -70:].float())
        return results

    torch.testing.assert_close(
        last_corner(x, weight), last_corner(x[-70:], weight[-70:]), rtol=0.01, atol=0.1
    )


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("far", ["q", "k", "v", "grad_out"])
def test_attention_with_any_tensor_at_a_stride_of_2_to_the_30(far, axis, device):
    torch.manual_seed(0)
    shape = [130 if i == 1 else 2 for i in range(3)] + [64]
    shape[axis] = 3
    tensors = {
        name: torch.randn(shape, device=device).bfloat16() for name in ("q", "k", "v", "grad_out")
    }

    def results(q, k, v, grad_out):
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        out = pk.attention(*inputs, causal=True)
        return out, *torch.autograd.grad(out, inputs, grad_out)

    spread = far_apart(tensors[far].transpose(0, axis).contiguous(), device).transpose(0, axis)
    torch.testing.assert_close(
        results(**tensors | {far: spread}), results(**tensors), rtol=0.02, atol=0.02
    )


ROW_WISE = {
    "rms_norm": lambda x, w: pk.rms_norm(x, w[0], residual=x)[0],
    "layer_norm": lambda x, w: pk.layer_norm(x, w[0], w[1]),
    "head norm": lambda x, w: pk.rope(x.unflatten(2, (-1, 32)), norm_weights=[w[0, :32]]),
    "glu": lambda x, w: pk.glu(x),
    "causal_conv1d": lambda x, w: pk.causal_conv1d(x, w[:4].T, activation="silu").y,
    "cross_entropy": lambda x, w: pk.cross_entropy(x, labels_for(x), reduction="none"),
    "linear_cross_entropy": lambda x, w: pk.linear_cross_entropy(
        x, w, labels_for(x), reduction="none"
    ),
}


def labels_for(x):
    return (torch.arange(x.shape[1], device=x.device) % 16).expand(x.shape[:2])


def last_row_of(name, x, weight):
    y = ROW_WISE[name](x := x.detach().requires_grad_(), weight)
    return y[-1].clone(), torch.autograd.grad(y, x, torch.ones_like(y))[0][-1].clone()


@pytest.mark.parametrize("name", ROW_WISE)
def test_the_rest_of_a_block_at_a_stride_of_2_to_the_30(name, device):
    x, weight = (torch.randn(shape, device=device).bfloat16() for shape in ((3, 20, 64), (16, 64)))
    torch.testing.assert_close(*(last_row_of(name, t, weight) for t in (far_apart(x, device), x)))


@pytest.mark.large
@pytest.mark.parametrize("name", ROW_WISE)
def test_the_rest_of_a_block_on_more_than_2_to_the_31_elements(name, gpu):
    x = torch.randn(513, 1024, 4096, dtype=torch.bfloat16, device=gpu)
    weight = torch.randn(16, 4096, dtype=torch.bfloat16, device=gpu) / 64
    torch.testing.assert_close(*(last_row_of(name, t, weight) for t in (x, x[-1:])))


@pytest.mark.large
def test_the_fused_loss_holds_one_chunk_of_logits(gpu):
    x, weight = (
        torch.randn(n, 2048, device=gpu).bfloat16().requires_grad_() for n in (16384, 151936)
    )
    labels = torch.randint(len(weight), (len(x),), device=gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    pk.linear_cross_entropy(x, weight, labels).backward()
    assert torch.cuda.max_memory_allocated() - before < 2.5 * 2**30


@pytest.mark.large
def test_a_model_on_128k_padded_tokens(gpu):
    from helpers.small_models import error, small_model

    model = small_model("llama", gpu).bfloat16().model
    pk.models.accelerate(model)
    ids = torch.randint(96, (1, 2**17), device=gpu)
    mask = (torch.arange(2**17, device=gpu) < 2**17 - 1000)[None]
    with torch.inference_mode():
        got, expected = model(ids, attention_mask=mask)[0][:, :-1000], model(ids[:, :-1000])[0]
    assert error(got, expected) < 1e-2
