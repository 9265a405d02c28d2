"""Every architecture of the installed transformers, built small, with inputs that it takes."""

import math

import torch
import transformers
from transformers.models.auto import modeling_auto

from sweep.inputs import possible_inputs
from sweep.small_configs import shrink

MOST_PARAMETERS = 70_000_000
# An architecture is built with the first of these heads that it has.
HEADS = [
    *("FOR_SPEECH_SEQ_2_SEQ_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_"),
    *("FOR_MASKED_LM_", "FOR_CAUSAL_LM_", "FOR_IMAGE_CLASSIFICATION_", "FOR_CTC_", ""),
]
CLASSES = {
    name: classes if isinstance(classes, str) else classes[0]
    for head in reversed(HEADS)
    for name, classes in getattr(modeling_auto, f"MODEL_{head}MAPPING_NAMES").items()
}

# Tried in this order.
WAYS = [{}, {"fill": True}, {"shallow": False}, {"narrow": False}, {"narrow": False, "fill": True}]
_ROTATION = {"rope_type": "default", "rope_theta": 1e4}
# Settings for the text model, where its defaults don't fit each other, by the start of its name.
MENDS = {
    ("glm4v_moe",): {"head_dim": 64, "rope_parameters": _ROTATION | {"mrope_section": [8, 4, 4]}},
    ("glm4v", "glm46v", "glmga", "glm_image"): {
        "rope_parameters": _ROTATION | {"partial_rotary_factor": 0.5}
    },
    ("qwen2_5_omni_thinker",): {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 128},
    ("granitemoehybrid",): {"layer_types": ["linear_attention", "full_attention"]},
    ("mamba2",): {"num_heads": 4},
    ("dory",): {
        **{f"n_{part}_layers": 2 for part in ("input", "recurrent", "output")},
        "num_hidden_layers": 6,
        "layer_types": [
            "sliding_attention",
            "mlp",
            "full_attention",
            "mlp",
            "full_attention",
            "mlp",
        ],
    },
    ("lfm2_moe",): {"layer_types": ["conv", "full_attention"]},
    ("dbrx",): {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    ("zamba2",): {"n_mamba_heads": 2, "mamba_headdim": 160, "attention_hidden_size": 320},
    ("zamba",): {
        **{"hidden_size": 64, "attention_hidden_size": 128, "attention_head_dim": 64},
        **{"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
    },
    ("qwen4_exp",): {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256},
        **{"indexer_budget": 16, "indexer_compress_ratio": 4},
    },
    ("cohere_compass",): {"rope_parameters": {"full_attention": _ROTATION}, "logit_scale": 1.0},
    ("hunyuan_vl",): {"head_dim": 32, "rope_parameters": _ROTATION | {"mrope_section": [4] * 4}},
    ("moonshine_streaming",): {"num_key_value_heads": 2},
    ("hunyuan_v1_moe",): {"moe_topk": 2, "num_experts": 4},
}


class Unbuildable(Exception):
    """transformers' own code fails on every configuration and input that we tried."""


def build(cls, settings, device, **how):
    """The usual small weights would make all attention uniform, and some gates 0."""
    torch.manual_seed(0)
    model = cls._from_config(cls.config_class(**_copied(settings)), dtype=torch.float32, **how)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        # Noise would make a speech model predict hours of sound.
        if parameter.is_floating_point() and parameter.numel() and "duration" not in name:
            noise = torch.randn(parameter.shape, generator=generator)
            inputs = parameter[0].numel() if parameter.ndim > 3 else math.prod(parameter.shape[-1:])
            is_matrix = parameter.ndim in (2, 4, 5) or (parameter.ndim == 3 and inputs > 16)
            parameter.data = noise * inputs**-0.5 if is_matrix else parameter.data + 0.1 * noise
    return model.eval().to(device)


def _copied(settings):
    return {name: _copied(x) if isinstance(x, dict) else x for name, x in settings.items()}


def small_architecture(name, device):
    """Returns its class, its settings, the model and its inputs."""
    failures = []
    mends = next((x for starts, x in MENDS.items() if name.startswith(starts)), {})
    for way in WAYS:
        try:
            cls = getattr(transformers, CLASSES[name])
            settings = shrink(cls.config_class().to_dict(), **way)
            settings.get("text_config", settings).update({} if "vision" in name else mends)
            with torch.device("meta"):
                size = cls._from_config(cls.config_class(**_copied(settings))).num_parameters()
            if size > MOST_PARAMETERS:
                raise Unbuildable(f"{size} parameters")
            model = build(cls, settings, "cpu")
        except Exception as error:
            failures.append(error)
            continue
        for inputs in possible_inputs(model):
            try:
                with torch.no_grad():
                    if not any(x.isfinite().all() for x in floats_in(model(**inputs))):
                        raise Unbuildable("no finite output")
                return cls, settings, model.to(device), {n: x.to(device) for n, x in inputs.items()}
            except Exception as error:
                failures.append(error)
    failure = failures[0] if failures else Unbuildable("no kind of input that we make")
    raise Unbuildable(f"{type(failure).__name__}: {' '.join(str(failure).split())[:150]}")


def floats_in(output):
    """Caches are left out, since generating tests them."""
    if torch.is_tensor(output):
        return [output] if output.is_floating_point() else []
    values = output.values() if isinstance(output, dict) else output
    is_many = isinstance(output, dict | tuple | list)
    return [x for value in values for x in floats_in(value)] if is_many else []
