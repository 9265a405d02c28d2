import copy
import gc
import pickle
import threading
import weakref

import peft
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.decoders import Fuse
from tokenizers.models import BPE
from transformers import DynamicCache, PreTrainedTokenizerFast, StoppingCriteria

from helpers.replaying import replaying
from helpers.small_models import ALL_ARCHITECTURES, HEADS, batch, error, small_model
from polykern.models import accelerate, quantize, release_graphs
from polykern.models._hugging_face.generation import cache, loop


@pytest.fixture
def counts(device):
    with replaying(device) as counts:
        yield counts


@pytest.fixture
def model(device):
    accelerate(model := small_model("qwen3", device).eval())
    return model


def generate(model, inputs=None, count=8, **options):
    torch.manual_seed(5)
    inputs = inputs or batch("left", model.device)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | options
    return model.generate(**inputs, max_new_tokens=count, **options)


def assert_same(got, expected):
    assert torch.equal(got.sequences, expected.sequences)
    assert error(torch.stack(got.logits), torch.stack(expected.logits)) < 1e-4


def assert_as_ordinary(model, *arguments, **options):
    got = generate(model, *arguments, **options)
    assert_same(got, generate(model, *arguments, disable_compile=True, **options))


@pytest.mark.parametrize("name", sorted(ALL_ARCHITECTURES.keys() - {"rwkv"}))
def test_the_text_is_that_of_the_ordinary_loop(name, device, counts):
    model = small_model(name, device).eval()
    batches = [batch(padding, device) for padding in ("left", "none", "holes")]
    expected = [generate(model, inputs) for inputs in batches]
    report = accelerate(model)
    for inputs, outputs in zip(batches, expected, strict=True):
        assert_same(generate(model, inputs), outputs)
    assert "generate" not in str(report.skipped)
    assert counts == {"captures": 2, "replays": 19}


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5_text"])
def test_a_long_text_outgrows_its_graphs(name, device, counts, monkeypatch):
    monkeypatch.setattr(cache, "_GRAIN", 4)
    monkeypatch.setattr(loop, "_MOST_ROOM", 8)
    accelerate(model := small_model(name, device).eval())
    assert_as_ordinary(model, count=32)
    assert counts["captures"] == 4


@pytest.mark.parametrize("scheme", ["w8", "w4", "a8w8"])
def test_a_quantised_model_is_replayed(scheme, device, counts):
    accelerate(model := small_model("qwen2_moe", device).eval())
    generate(model)
    quantize(model, scheme)
    assert_as_ordinary(model)
    assert counts == {"captures": 2, "replays": 12}


def test_sampling_draws_the_same_tokens(model, counts):
    assert_as_ordinary(model, do_sample=True, top_k=20, repetition_penalty=1.3)
    assert counts["replays"] == 6


def test_guidance_calls_the_model_with_its_own_cache(model, counts):
    assert_as_ordinary(
        model, {"input_ids": batch()["input_ids"][:1].to(model.device)}, guidance_scale=2.0
    )
    assert counts["replays"] == 6


class After(StoppingCriteria):
    """Does something once the text has 25 tokens, and stops at 28."""

    def __init__(self, action=lambda: None):
        self.action = action

    def __call__(self, input_ids, scores, **_):
        if input_ids.shape[1] == 25:
            self.action()
        return torch.full_like(input_ids[:, 0], input_ids.shape[1] >= 28, dtype=torch.bool)


class Streamer(list):
    put = list.append

    def end(self):
        self.append(None)


def test_streamers_and_stopping_criteria_see_each_token(model, counts):
    streamer = Streamer()
    made = generate(model, count=50, streamer=streamer, stopping_criteria=[After()]).sequences
    assert streamer.pop() is None and made.shape[1] == 28
    assert torch.equal(torch.stack(streamer[1:], 1), made[:, 21:].cpu())
    assert counts == {"captures": 1, "replays": 5}


def test_a_stop_string_ends_the_text(model, counts):
    vocabulary = {chr(ord(" ") + i): i for i in range(96)}
    letters = Tokenizer(BPE(vocabulary, []))
    letters.decoder = Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters)
    inputs = {"input_ids": batch()["input_ids"][:1].to(model.device)}
    expected = generate(model, inputs, disable_compile=True).sequences
    stop = "".join(chr(ord(" ") + i) for i in expected[0, 24:27].tolist())
    made = generate(model, inputs, 30, stop_strings=[stop], tokenizer=tokenizer).sequences
    assert torch.equal(made, expected[:, :27]) and counts == {"captures": 1, "replays": 4}


def test_an_end_token_ends_each_row_where_it_should(model, counts):
    inputs = batch("left", model.device)
    ends = generate(model, disable_compile=True).sequences[:, [23, 26, 25]].diagonal().tolist()
    options = {"max_new_tokens": 30, "do_sample": False, "eos_token_id": ends}
    expected = model.generate(**inputs, **options, disable_compile=True)
    assert expected.shape[1] <= 27
    for _ in range(2):
        assert torch.equal(model.generate(**inputs, **options), expected)
    assert counts["captures"] == 1


@pytest.mark.parametrize("name", ["mistral", "qwen3_5_text"])
def test_a_returned_cache_is_the_callers_own(name, device, counts):
    model = small_model(name, device).eval()
    expected = generate(model, count=14)
    accelerate(model)
    first = generate(model, past_key_values=(own := DynamicCache(config=model.config)))
    generate(model, batch("none", device))
    mask = torch.nn.functional.pad(batch("left", device)["attention_mask"], (0, 8), value=1)
    inputs = {"input_ids": first.sequences, "attention_mask": mask}
    rest = generate(model, inputs, 6, past_key_values=own)
    assert torch.equal(rest.sequences, expected.sequences)
    assert error(torch.stack(rest.logits), torch.stack(expected.logits[8:])) < 1e-4
    assert counts["captures"] == 1


def _edit_in_place(model):
    model.model.layers[0].mlp.up_proj.weight.data.neg_()


def _replace_data(model):
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = -weight.data


def _replace_parameter(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def _change_setting(model):
    model.model.layers[1].self_attn.scaling *= -3


def _change_config(model):
    model.config.num_hidden_layers = 1


def _add_hook(model):
    model.model.layers[0].register_forward_hook(lambda _, __, y: -y)


CHANGES = [_edit_in_place, _replace_data, _replace_parameter, _change_setting, _add_hook]


@pytest.mark.parametrize("change", [*CHANGES, _change_config])
def test_a_change_between_calls_is_followed(change, model, counts):
    before = generate(model)
    change(model)
    assert not torch.equal(generate(model).sequences, before.sequences)
    assert_as_ordinary(model)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_during_a_call_is_followed(change, model, counts):
    other = copy.deepcopy(model)
    got = generate(model, count=50, stopping_criteria=[After(lambda: change(model))])
    stop = [After(lambda: change(other))]
    assert_same(got, generate(other, count=50, stopping_criteria=stop, disable_compile=True))
    assert counts["replays"] >= 2


def test_adapters_are_followed(model, counts):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    generate(model)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.add_adapter("second", config)
    assert_as_ordinary(adapted.eval())
    with adapted.disable_adapter():
        assert_as_ordinary(adapted)
    adapted.set_adapter("second")
    assert_as_ordinary(adapted)
    model.model.layers[0].mlp.up_proj.scale_layer(5.0)
    assert_as_ordinary(adapted)
    assert_as_ordinary(adapted.merge_and_unload())
    assert counts == {"captures": 6, "replays": 36}


def test_autocast_and_inference_mode_get_graphs_of_their_own(model, device, counts):
    with torch.inference_mode():
        assert_as_ordinary(model)
    assert_as_ordinary(model)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            got, expected = generate(model, count=5), generate(model, count=5, disable_compile=True)
        assert error(got.logits[1], expected.logits[1]) < 2e-2
        _edit_in_place(model)
    assert counts["captures"] == 3


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


class Steering(torch.nn.Identity):
    pass


@pytest.mark.parametrize(
    ("settings", "change", "options", "reason"),
    [
        ({}, _add_hook, {}, "model.layers.0 has a hook"),
        ({}, torch.nn.Module.train, {}, "the model is in training mode"),
        ({}, lambda x: x.add_module("own", Steering().eval()), {}, "own is of the class Steering"),
        ({}, id, {"num_beams": 2}, "it searches beams"),
        ({}, id, {"use_cache": False}, "it has no cache"),
        ({}, id, {"output_hidden_states": True}, "it is given output_hidden_states"),
        (DYNAMIC | {"max_position_embeddings": 24}, id, {}, "its steps wait for the host"),
    ],
)
def test_the_report_says_why_a_call_is_ordinary(settings, change, options, reason, device, counts):
    models = [small_model("llama", device, HEADS | settings).eval() for _ in range(2)]
    report = accelerate(models[0])
    for model in models:
        change(model)
    with torch.inference_mode():
        assert_same(*(generate(model, **options) for model in models))
    assert f"generate: {reason}" in report.skipped[""] and counts["captures"] == 0


@pytest.mark.parametrize("how", ["release", "undo", "delete", "too large"])
def test_the_kept_memory_is_freed(how, device, counts, monkeypatch):
    report = accelerate(model := small_model("llama", device).eval())
    generate(model)
    kept = weakref.ref(loop._kept[model].step.cache.layers[0].keys)
    if how == "release":
        release_graphs(model)
    elif how == "undo":
        report.undo()
    elif how == "too large":
        monkeypatch.setattr(loop, "_most_bytes", lambda _: 1000)
        generate(model)
    else:
        del model, report
        gc.collect()
    assert kept() is None


def test_a_kept_graph_keeps_no_weights_alive(gpu):
    accelerate(model := small_model("llama", gpu).eval())
    generate(model)
    before = torch.cuda.memory_allocated()
    model.cpu()
    assert before - torch.cuda.memory_allocated() >= sum(x.nbytes for x in model.parameters())
    assert_as_ordinary(model.to(gpu))


def test_a_pickled_model_is_replayed(model, counts):
    expected = generate(model)
    assert_same(generate(pickle.loads(pickle.dumps(model))), expected)
    assert counts["captures"] == 2


def test_threads_can_generate_at_once(model, device, counts):
    batches = [batch(padding, device) for padding in ("left", "holes", "none")]
    expected, got = [generate(model, x, 20, disable_compile=True) for x in batches], {}

    def run(i):
        got[i] = [generate(model, batches[i], 20) for _ in range(3)]

    threads = [threading.Thread(target=run, args=(i,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i, outputs in enumerate(expected):
        for one in got[i]:
            assert_same(one, outputs)
    assert counts["replays"] >= 9 * 18
