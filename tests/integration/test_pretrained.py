from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama

import polykern as pk
from helpers.common import run_script

MODEL = "HuggingFaceTB/SmolLM2-135M"


@torch.no_grad()
def test_smollm2_gives_the_same_logits_with_our_rope(monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["assignment"][:1200], return_tensors="pt")
    expected, calls = model(**tokens).logits, []

    def rotate(q, k, cos, sin):
        calls.append(q.shape)
        rotated = pk.rope(q.transpose(1, 2), k.transpose(1, 2), cos=cos, sin=sin)
        return [x.transpose(1, 2) for x in rotated]

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotate)
    logits = model(**tokens).logits
    assert len(calls) == model.config.num_hidden_layers
    assert (logits - expected).norm() / expected.norm() < 1e-5
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))


@torch.no_grad()
def test_smollm2_generates_the_same_text_with_our_attention(monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="eager"
    )
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["assignment"][:400], return_tensors="pt")
    options = {**tokens, "max_new_tokens": 20, "do_sample": False}
    expected, caches = model.generate(**options), {}

    def attend(module, q, k, v, mask, scaling, **_):
        """Of the model's own cache, only the new tokens are read."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if module not in caches:
            caches[module] = torch.zeros(2, 1, expected.shape[1], *k.shape[2:])
            caches[module][:, :, : k.shape[1]] = torch.stack([k, v])
            return pk.attention(q, k, v, causal=True, scale=scaling), None
        before, new = torch.tensor([k.shape[1] - 1]), {"k": k[:, -1:], "v": v[:, -1:]}
        return pk.attention_decode(q, *caches[module], before, **new, scale=scaling), None

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attend)
    assert torch.equal(model.generate(**options), expected)
    assert len(caches) == model.config.num_hidden_layers


def test_weight_only_int8_keeps_smollm2s_perplexity_within_one_percent():
    script = """
        from benchmarks.perplexity import perplexity
        print(perplexity("weight-only int8", 6) / perplexity("float32", 6))
    """
    assert abs(float(run_script(script)) - 1) < 0.01
