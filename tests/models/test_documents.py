"""Each packed document, and each padded row of RWKV, gives what it gives alone."""

from itertools import accumulate

import pytest
import torch

from helpers.small_models import batch, error, small_model
from polykern.models import accelerate

LENGTHS = [[9, 1, 11], [21], [2, 19]]


def marks(how, device):
    positions = torch.tensor([[i for n in row for i in range(n)] for row in LENGTHS], device=device)
    offsets = torch.tensor([0, *accumulate(n for row in LENGTHS for n in row)], device=device).int()
    by_offsets = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    return {
        "positions": {"position_ids": positions},
        "masked": {"position_ids": positions, "attention_mask": torch.ones_like(positions)},
        "offsets": by_offsets,
        "both": by_offsets | {"position_ids": positions},
    }[how]


def alone(model, ids):
    rows = [row.split(lengths) for row, lengths in zip(ids, LENGTHS, strict=True)]
    return torch.stack([torch.cat([model(x[None]).logits[0] for x in row]) for row in rows])


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text", "qwen3_5_text", "kimi_linear"])
@pytest.mark.parametrize("how", ["positions", "masked", "offsets", "both"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_documents_stay_apart(name, how, use_cache, device):
    model, ids = small_model(name, device), batch("none", device)["input_ids"]

    def with_grads(logits):
        grads = torch.autograd.grad(
            logits.square().sum(), model.parameters(), materialize_grads=True
        )
        return logits, torch.cat([x.flatten() for x in grads])

    expected = with_grads(alone(model, ids))
    accelerate(model)
    got = with_grads(model(ids, use_cache=use_cache, **marks(how, device)).logits)
    assert max(map(error, got, expected)) < 1e-4


@pytest.mark.parametrize("name", ["mistral", "qwen3_5_text"])
@torch.no_grad()
def test_only_the_first_document_continues_a_cache(name, device):
    model, ids = small_model(name, device).eval(), batch("none", device)["input_ids"][:1]
    expected = torch.cat([model(ids[:, :12]).logits[:, 8:], model(ids[:, 12:]).logits], 1)
    accelerate(model)
    cache = model(ids[:, :8], use_cache=True).past_key_values
    positions = torch.tensor([[*range(8, 12), *range(9)]], device=device)
    assert (
        error(model(ids[:, 8:], past_key_values=cache, position_ids=positions).logits, expected)
        < 1e-4
    )


@pytest.mark.parametrize("name", ["mistral", "qwen3_5_text"])
@pytest.mark.parametrize("how", ["checkpointed", "compiled"])
def test_documents_stay_apart_when(how, name, device):
    torch.compiler.reset()
    model, ids = small_model(name, device), batch("none", device)["input_ids"]
    expected = alone(model, ids)
    accelerate(model)
    model.compile(backend="eager") if how == "compiled" else model.gradient_checkpointing_enable()
    logits = model(ids, use_cache=False, **marks("masked", device)).logits
    assert error(logits, expected) < 1e-4
    weight = model.get_input_embeddings().weight
    assert (
        error(*(torch.autograd.grad(x.square().sum(), weight)[0] for x in (logits, expected)))
        < 1e-4
    )


@pytest.mark.parametrize("padding", ["left", "right", "holes"])
@torch.no_grad()
def test_rwkv_carries_each_rows_state_past_its_padding(padding, device):
    model, inputs = small_model("rwkv", device).eval(), batch(padding, device)
    ids, real = inputs["input_ids"], inputs["attention_mask"].bool()
    expected = torch.cat(
        [model(x[None, kept]).logits[0] for x, kept in zip(ids, real, strict=True)]
    )
    accelerate(model)
    first = model(ids[:, :10], attention_mask=real[:, :10], use_cache=True)
    second = model(ids[:, 10:], attention_mask=real, state=first.state, output_hidden_states=True)
    assert error(torch.cat([first.logits, second.logits], 1)[real], expected) < 1e-4
