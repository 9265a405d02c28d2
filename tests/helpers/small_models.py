"""Each covered architecture, built small from its configuration."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from polykern.models import accelerate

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
# Each one's options, and the operators that it must get.
ARCHITECTURES = {
    "rwkv": ({"num_hidden_layers": 3, "rescale_every": 2}, "wkv"),
    "llama": (HEADS, "rope attention"),
    "mistral": (HEADS | {"sliding_window": 7}, "rope attention"),
    "qwen2": (HEADS, "rope attention"),
    "qwen3": (HEADS | {"head_dim": 32}, "rope attention"),
    "mixtral": (HEADS | {"num_local_experts": 4}, "rope attention moe"),
    "qwen2_moe": (HEADS | QWEN_MOE | {"shared_expert_intermediate_size": 32}, "rope attention moe"),
    "qwen3_moe": (HEADS | QWEN_MOE, "rope attention moe"),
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
        "kda attention moe",
    ),
}


def small_model(name, device="cpu", options=None, **how):
    torch.manual_seed(0)
    options = ARCHITECTURES[name][0] if options is None else options
    config = AutoConfig.for_model(name, **SIZES | options)
    return AutoModelForCausalLM.from_config(config, **how).to(device)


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
    logits = model(**inputs, use_cache=False).logits
    if "attention_mask" in inputs:
        logits = logits[inputs["attention_mask"].bool()]
    logits.float().logsumexp(-1).square().mean().backward()
    return {"logits": logits} | {
        n: x.grad for n, x in model.named_parameters() if x.grad is not None
    }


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
