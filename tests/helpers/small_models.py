"""Each covered architecture, built small from its configuration."""

from types import SimpleNamespace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from polykern.models import accelerate
from polykern.models._swapping import is_swapped

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
SHARED = QWEN_MOE | {"shared_expert_intermediate_size": 32}
WINDOWS = {"head_dim": 16, "sliding_window": 5}
DENSE, MOE = "rms_norm glu rope attention", "moe moe_route"
# With no shared expert, there is no gated MLP of its own.
SPARSE = f"rms_norm rope attention {MOE}"
# Each one's options, and the operators that it must get.
ARCHITECTURES = {
    "rwkv": ({"num_hidden_layers": 3, "rescale_every": 2}, "wkv layer_norm"),
    "llama": (HEADS, DENSE),
    "mistral": (HEADS | {"sliding_window": 7}, DENSE),
    "qwen2": (HEADS, DENSE),
    "qwen3": (HEADS | {"head_dim": 32}, DENSE),
    "mixtral": (HEADS | {"num_local_experts": 4}, SPARSE),
    "qwen2_moe": (HEADS | SHARED, f"{DENSE} {MOE}"),
    "qwen3_moe": (HEADS | QWEN_MOE, SPARSE),
    "qwen3_5_text": (HEADS | DELTA, f"{DENSE} causal_conv1d kda"),
    "kimi_linear": (
        HEADS
        | {
            "num_key_value_heads": 4,
            "layer_types": ["linear_attention", "full_attention"],
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "kv_lora_rank": 32,
            "qk_nope_head_dim": 16,
            "qk_rope_head_dim": 8,
            "v_head_dim": 16,
            "linear_head_dim": 16,
            "linear_num_heads": 2,
        },
        f"rms_norm glu causal_conv1d kda attention {MOE}",
    ),
}
# These differ from the above only in details, so fewer tests run them.
MORE_ARCHITECTURES = {
    "qwen3_next": (HEADS | DELTA | SHARED, f"{DENSE} causal_conv1d kda {MOE}"),
    "qwen3_5_moe_text": (HEADS | DELTA | SHARED, f"{DENSE} causal_conv1d kda {MOE}"),
    "olmo_hybrid": (HEADS | DELTA, f"{DENSE} causal_conv1d kda"),
    "gemma2": (HEADS | WINDOWS | {"final_logit_softcapping": 2.0}, DENSE),
    "gemma3_text": (HEADS | WINDOWS, DENSE),
    "phi3": (HEADS | {"partial_rotary_factor": 0.5}, DENSE),
    "glm": (HEADS | {"head_dim": 16}, DENSE),
    "glm4": (HEADS | {"head_dim": 16}, DENSE),
    "olmo": (HEADS, "layer_norm glu rope attention"),
    "olmo2": (HEADS, DENSE),
    "cohere": (HEADS, "layer_norm glu rope attention"),
    "granite": (HEADS | {"logits_scaling": 3.0}, DENSE),
    "ernie4_5": (HEADS | {"head_dim": 16}, DENSE),
    "gpt_oss": (
        HEADS | WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
        SPARSE,
    ),
    "deepseek_v3": (
        HEADS
        | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 32}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
        | {"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16}
        | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8},
        f"{DENSE} {MOE}",
    ),
}
ALL_ARCHITECTURES = ARCHITECTURES | MORE_ARCHITECTURES


def small_model(name, device="cpu", options=None, **how):
    torch.manual_seed(0)
    options = ALL_ARCHITECTURES[name][0] if options is None else options
    config = AutoConfig.for_model(name, **SIZES | options)
    model = AutoModelForCausalLM.from_config(config, **how)
    for name, weight in model.named_parameters():
        if "norm" in name:  # Or a weight that was left out would not show.
            weight.data += 0.2 * torch.randn_like(weight)
        if "linear_attn.A_log" in name:  # For a memory of more than a token or two.
            weight.data -= 3
    return model.to(device)


def batch(padding="none", device="cpu"):
    ids = torch.randint(2, 96, (3, 21), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    if padding == "left":
        mask[1, :5] = mask[2, :18] = 0
    elif padding == "right":
        mask[0, 12:] = mask[2, 3:] = 0
    elif padding == "holes":
        mask[0, 4:9] = mask[1, 2::3] = 0
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def error(got, expected):
    return (
        (got.double() - expected.double()).norm() / expected.double().norm().clamp(1e-12)
    ).item()


def training_step(model, inputs):
    model.zero_grad()
    logits = without_padding(model)(**inputs, use_cache=False).logits
    if "attention_mask" in inputs:
        logits = logits[inputs["attention_mask"].bool()]
    logits.float().logsumexp(-1).square().mean().backward()
    return {"logits": logits} | {
        n: x.grad for n, x in model.named_parameters() if x.grad is not None
    }


def without_padding(model):
    """transformers' RWKV ignores its mask, so this gives it each row's real tokens alone."""

    def forward(input_ids, attention_mask, **options):
        rows = [
            model(ids[None, real], **options).logits[0]
            for ids, real in zip(input_ids, attention_mask.bool(), strict=True)
        ]
        logits = rows[0].new_zeros(*input_ids.shape, rows[0].shape[-1])
        return SimpleNamespace(logits=logits.index_put((attention_mask.bool(),), torch.cat(rows)))

    is_needed = model.config.model_type == "rwkv" and not is_swapped(model)
    return forward if is_needed else model


def assert_same_step(model, inputs, tolerance=1e-4):
    expected = training_step(model, inputs)
    report = accelerate(model)
    got = training_step(model, inputs)
    assert got.keys() == expected.keys()
    largest = max(x.norm() for name, x in expected.items() if name != "logits")
    for name, values in expected.items():
        # A key's bias has a gradient of zero, but for rounding.
        if values.norm() > 1e-5 * largest:
            assert error(got[name], values) < tolerance, name
    return report
