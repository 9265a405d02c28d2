"""Each packed document, and each padded row of RWKV, gives what it gives alone."""

import copy
from itertools import accumulate

import pytest
import torch
from transformers import DynamicCache

from helpers.small_models import batch, error, small_model
from polykern.models import accelerate
from sweep.architectures import small_architecture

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


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3_5_text", "kimi_linear"])
@pytest.mark.parametrize("last", [1, 2, 9])
@pytest.mark.parametrize("how", ["positions", "offsets", "generate"])
@torch.no_grad()
def test_a_packed_cache_continues_its_last_documents(name, last, how, device):
    model, ids = small_model(name, device).eval(), batch("none", device)["input_ids"][:2]
    begins, rows = [12 - last, 0], list(ids)
    positions = torch.stack([torch.arange(21, device=device) - x for x in begins])
    positions[0, : begins[0]] += begins[0]
    accelerate(ours := copy.deepcopy(model))

    if how == "generate":
        options = {"max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
        made = ours.generate(ids[:, :12], position_ids=positions[:, :12], **options)
        got, rows = torch.stack(made.logits[1:], 1), list(made.sequences[:, :-1])
    else:
        offsets = torch.tensor([0, begins[0], 12, 24], device=device).int()
        cache, parts = DynamicCache(config=model.config), []
        for part in (slice(12), slice(12, 13), slice(13, 14), slice(14, 21)):
            given = {"position_ids": positions[:, part]}
            if how == "offsets":
                given = {} if part.start else {"cu_seq_lens_q": offsets}
            parts.append(ours(ids[:, part], past_key_values=cache, **given).logits)
        got = torch.cat(parts[1:], 1)
    for row, begin, logits in zip(rows, begins, got, strict=True):
        assert error(logits, model(row[None, begin:]).logits[0, 12 - begin :]) < 1e-4


@pytest.mark.parametrize("with_types", [False, True])
@torch.no_grad()
def test_documents_stay_apart_where_an_outer_model_makes_the_masks(with_types, device):
    model, inputs = small_architecture("gemma3", device)[2:]
    ids = inputs["input_ids"][:1]
    expected = model(ids[:, 10:]).logits
    accelerate(model)
    given = {"position_ids": torch.tensor([[*range(10), *range(5)]], device=device)}
    given["attention_mask"] = torch.ones_like(ids[:, :15])
    given["token_type_ids"] = torch.zeros_like(ids[:, :15]) if with_types else None
    first = model(ids[:, :15], use_cache=True, **given)
    second = model(ids[:, 15:], past_key_values=first.past_key_values)
    assert error(torch.cat([first.logits[:, 10:], second.logits], 1), expected) < 1e-4


@pytest.mark.parametrize(
    "name", ["minimax", "recurrent_gemma", "deepseek_v4", "paligemma", "llama4_text"]
)
def test_the_report_says_where_documents_are_still_mixed(name):
    report = accelerate(small_architecture(name, "cpu")[2])
    assert "packed documents" in str(report.skipped)
    assert "packed documents" not in str(report.swapped)


@pytest.mark.parametrize("kept", [0, 4, 10])
@torch.no_grad()
def test_a_packed_cache_may_be_cropped(kept, device):
    model, ids = small_model("llama", device).eval(), batch("none", device)["input_ids"][:1]
    begin = 8 if kept > 8 else 0
    expected = model(ids[:, begin:]).logits[:, 20 - begin :]
    accelerate(model)
    positions = torch.tensor([[*range(8), *range(4)]], device=device)
    cache = model(ids[:, :12], position_ids=positions).past_key_values
    cache.crop(kept - 12)
    model(ids[:, kept:20], past_key_values=cache)
    assert error(model(ids[:, 20:], past_key_values=cache).logits, expected) < 1e-4


@torch.no_grad()
def test_a_packed_cache_keeps_its_rows(device):
    model, ids = small_model("llama", device).eval(), batch("none", device)["input_ids"]
    accelerate(model)
    cache = model(ids, **marks("positions", device)).past_key_values
    cache.batch_select_indices(torch.tensor([0, 2]))
    with pytest.raises(ValueError, match="past_key_values was filled with 3 rows"):
        model(ids[:2, :1], past_key_values=cache)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "kimi_linear"])
@torch.no_grad()
def test_documents_stay_apart_under_a_mask_of_their_own(name, device):
    model, ids = small_model(name, device), batch("none", device)["input_ids"]
    expected, given = alone(model, ids), marks("positions", device)
    accelerate(model)
    numbers = (given["position_ids"] == 0).cumsum(1)
    mask = (numbers[:, :, None] == numbers[:, None]).tril()[:, None]
    assert error(model(ids, attention_mask=mask, **given).logits, expected) < 1e-4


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
