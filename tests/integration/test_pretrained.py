from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama

import polykern as pk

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
