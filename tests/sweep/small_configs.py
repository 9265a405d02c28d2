"""Shrinks any of transformers' default configurations. Head sizes and kinds of layers stay."""

import re

VOCABULARY = 160

DEPTH = re.compile(r"(^|_)(num_\w*layers|n_layers?|\w*coder_layers|depth|num_blocks)$|^layers$")
WIDTH = ("hidden_size", "d_model", "n_embd", "embed_dim", "dim", "emb_dim", "hidden_dim")
HEADS = ("num_attention_heads", "encoder_attention_heads", "n_head", "n_heads", "num_heads")
# The most that a number may be, by the pattern of its name.
LIMITS = {
    r"vocab_size|group_vocab": VOCABULARY,
    r"(intermediate|ffn|ffn_hidden|mlp|feed_?forward)_(size|dim)|^d_ff$|_inner$": 64,
    r"experts?_per_tok|^moe_(top)?_?k$|top_k_experts|^top_k$|num_selected_experts": 2,
    r"^(n|num|moe)_\w*experts$": 4,
    r"^n_groups?$|topk_group|expert_group|mamba_n_groups": 1,
    r"shared_experts?$|first_k_dense|num_dense_layers": 1,
    r"lora_rank|d_state|^state_size|ssm_state_size": 32,
    r"^sliding_window(_size)?$|attention_chunk_size|^local_attention$": 9,
    r"^index_topk$": 16,
    r"(index|linear)_\w*heads$|^index_topk_blocks": 2,
    r"^index_block_size|^(mamba_)?chunk_size$": 4,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions": 512,
    r"max_source_positions": 48,
    r"feature_layers?$|attn_layer_offset": 1,
    r"attn_layer_period|^num_frames$": 2,
    r"^image_size$": 384,
    r"num_kv_shared_layers|nextn_predict_layers": 0,
}
# For what a default configuration leaves out, though its model needs it.
UNSET = {
    **{"vocab_size": VOCABULARY, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0},
    **{"num_experts_per_tok": 2, "top_k_experts": 2, "n_shared_experts": 1, "sliding_window": 9},
    **{"num_experts": 4, "n_routed_experts": 4, "moe_intermediate_size": 64},
    **{"attn_layer_indices": [1], "vocabulary_map": {"<image>": 99}, "default_language": "en_XX"},
}


def shrink(settings, narrow=True, shallow=True, fill=False):
    """`narrow` leaves two heads, `shallow` one layer of each kind, and `fill` nothing unset."""
    widths = {}
    _shrink(settings, widths if narrow else None, shallow, fill)
    _replace_widths(settings, widths)
    return settings


def _is_count(value):
    return type(value) is int and value > 0


def _shrink(settings, widths, shallow, fill):
    for value in settings.values():
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            _shrink(value, widths, shallow, fill)
    if fill:
        settings |= {name: x for name, x in UNSET.items() if settings.get(name, 0) is None}
    if shallow:
        _drop_layers(settings)
    if widths is not None:
        _drop_heads(settings, widths)
    for name, value in settings.items():
        for pattern, most in LIMITS.items():
            if re.search(pattern, name) and _is_count(value):
                settings[name] = min(value, most)
                break
            if re.search(pattern, name) and isinstance(value, list) and all(map(_is_count, value)):
                settings[name] = [min(x, most) for x in value]
                break
        if re.search(r"token_(id|index)$|_idx$|^(pad|bos|eos)_index", name):
            ids = [x if not _is_count(x) or x < 100 else 100 + x % 60 for x in _listed(value)]
            settings[name] = ids if isinstance(value, list) else ids[0]
    patch, windowed = settings.get("patch_size"), "depths" in settings
    if _is_count(patch) and _is_count(settings.get("image_size")) and patch > 8 and not windowed:
        settings["image_size"] = 4 * patch
    for name in {"depths", "num_block_repeats"} & set(settings):
        if isinstance(settings[name], list) and all(map(_is_count, settings[name])):
            settings[name] = [min(x, 2) for x in settings[name]]


def _listed(value):
    return value if isinstance(value, list) else [value]


def _drop_layers(settings):
    depths = {name: x for name, x in settings.items() if DEPTH.search(name) and _is_count(x)}
    depths = {name: x for name, x in depths.items() if "feat_extract" not in name}
    for name in [x for x in settings if re.search("out_(features|indices)|stage_names", x)]:
        if "depths" not in settings:
            del settings[name]
    for depth in {x for x in depths.values() if x > 2}:
        lists = [name for name, x in settings.items() if isinstance(x, list) and len(x) == depth]
        lists = [name for name in lists if not re.search("conv|ratio.*sampl|token", name)]
        kinds = [str([settings[name][i] for name in lists]) for i in range(depth)]
        kept = sorted({0, 1, *[i for i in range(depth) if kinds[i] not in kinds[:i]][:4]})
        settings |= {name: [settings[name][i] for i in kept] for name in lists}
        settings |= {name: len(kept) for name, x in depths.items() if x == depth}
        if isinstance(by_layer := settings.get("per_layer_config"), dict):
            by_layer = {int(i): x for i, x in by_layer.items()}
            settings["per_layer_config"] = {
                n: by_layer[i] for n, i in enumerate(kept) if i in by_layer
            }


def _drop_heads(settings, widths):
    width, heads = (
        next((settings[name] for name in names if _is_count(settings.get(name))), None)
        for names in (WIDTH, HEADS)
    )
    if width and not heads and width > 1024:
        widths.setdefault(width, 128)
    if not width or not heads or heads <= 2:
        return
    is_tied = width % heads == 0 and settings.get("head_dim") in (None, width // heads)
    narrower = widths.setdefault(width, 2 * width // heads if is_tied else 128)
    kept = narrower * heads // width if is_tied and narrower * heads % width == 0 else 2
    for name, value in settings.items():
        if name.endswith(("heads", "n_head", "_query_groups")) and _is_count(value):
            if "mamba" in name and value * narrower % width == 0:
                settings[name] = value * narrower // width
            else:
                settings[name] = kept if value >= heads else 1
        if name == "mamba_d_ssm" and _is_count(value):
            settings[name] = value * narrower // width


def _replace_widths(settings, widths):
    for name, value in settings.items():
        if isinstance(value, dict):
            _replace_widths(value, widths)
        elif _is_count(value) and _is_width(str(name)):
            settings[name] = widths.get(value, value)


def _is_width(name):
    others = "head|image|window|kernel|rank|d_kv"
    return re.search(
        "size|dim|width|embd|d_model|channels|upsample_groups", name
    ) and not re.search(others, name)
