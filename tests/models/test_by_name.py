import pytest
import torch

import polykern.models  # noqa: F401
from helpers.small_models import HEADS, batch, error, small_model, training_step

EXPERTS = {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", HEADS),
        ("gpt2", {"n_head": 4, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}),
        ("gemma2", HEADS | {"head_dim": 16, "attn_logit_softcapping": 0.1, "sliding_window": 5}),
        ("gpt_oss", HEADS | EXPERTS),
    ],
)
@pytest.mark.parametrize("padding", ["none", "left"])
def test_it_equals_eager_attention(name, options, padding, device, calls):
    models = (
        small_model(name, device, options, attn_implementation=x) for x in ("polykern", "eager")
    )
    assert error(*(training_step(x, batch(padding, device))["logits"] for x in models)) < 1e-5
    assert len(calls["attention"]) == 2


@pytest.mark.parametrize("name", ["bloom", "xglm"])
def test_a_model_with_attention_of_its_own_is_refused_as_it_is_built(name):
    with pytest.raises(ValueError, match=r"can't serve .* attention code of their own"):
        small_model(name, options={"num_attention_heads": 4}, attn_implementation="polykern")


def test_a_call_that_we_cannot_serve_is_refused():
    model = small_model("llama", options=HEADS | {"head_dim": 264}, attn_implementation="polykern")
    with pytest.raises(NotImplementedError, match="its heads have over 256 channels"):
        model(batch()["input_ids"])


def test_offsets_keep_sequences_apart():
    model, ids = small_model("llama", attn_implementation="polykern"), batch()["input_ids"][:1]
    offsets = {f"cu_seq_lens_{x}": torch.tensor([0, 9, 21]) for x in "qk"}
    assert error(model(ids, **offsets).logits[:, 9:], model(ids[:, 9:]).logits) < 1e-5
