"""Whatever an architecture does before `accelerate`, it does after. `make sweep` runs them all."""

import random
from contextlib import nullcontext

import huggingface_hub
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from polykern.models import QuantizationConfig, accelerate, dequantize, quantize
from sweep import calls
from sweep.architectures import CLASSES, Unbuildable, build, small_architecture

# Each of these has broken an assumption.
ALWAYS = [
    *("pegasus_x", "minimax_m3_vl_text", "deepseek_v32", "glm_moe_dsa", "gemma4_text", "bloom"),
    *("xglm", "swin", "beit", "parakeet_ctc", "doge", "gpt_oss", "llava", "t5", "param2moe"),
    *("ergo", "inkling2", "qwen4_exp_text", "bamba", "bridgetower", "clipseg", "mask2former"),
    *("gemma3", "minimax", "hunyuan_vl_text", "inkling_text", "moshi", "xlm", "qwen3_vl_moe"),
    *("jetmoe", "recurrent_gemma", "mamba"),
]
SAMPLE = 30

pytestmark = pytest.mark.filterwarnings("ignore")


def pytest_generate_tests(metafunc):
    names = sorted(CLASSES)
    if not metafunc.config.getoption("all_architectures"):
        names = sorted({*random.Random(0).sample(names, SAMPLE), *ALWAYS} & set(names))
    metafunc.parametrize("name", names)


@pytest.fixture(autouse=True)
def sdpa_by_its_definition(device):
    """torch's fused GPU kernels depart from it where `finfo.min` hides all of a query's keys."""
    with nullcontext() if device == "cpu" else sdpa_kernel(SDPBackend.MATH):
        yield


def compare(label, expected, model, inputs, refusal=()):
    found = {}
    for call, results in expected.items():
        try:
            differences = calls.differences(calls.run(call, model, inputs), results)
        except refusal as error:
            differences = "can't serve" not in str(error) and repr(error)
        except Exception as error:
            differences = repr(error)
        if differences:
            found[label, call] = differences
    return found


def in_float64(model):
    model = calls.copy_of(model).cpu().double()
    if model._can_set_experts_implementation():
        model.set_experts_implementation("eager")  # The grouped product lacks float64.
    return model


def is_touchy(call, model, inputs):
    """Whether a change as small as rounding moves its results, as with near ties in a top-k."""
    nudged, generator = calls.copy_of(model), torch.Generator().manual_seed(0)
    for x in filter(torch.is_floating_point, nudged.parameters()):
        x.data *= 1 + 1e-5 * torch.randn(x.shape, generator=generator).to(x)
    return bool(compare("", {call: calls.run(call, model, inputs)}, nudged, inputs))


def settled(found, model, other, inputs):
    """Where rounding may be the cause, float64 decides. `other` is `model` with our kernels."""
    for (label, call), differences in list(found.items()):
        sizes = differences if isinstance(differences, dict) else {"": None}
        if not all(isinstance(size, float) for size in sizes.values()):
            continue
        # A ReLU that tips over moves the gradients a little, and the outputs not at all.
        tipped = all("grad" in str(name) and size < 0.05 for name, size in sizes.items())
        if tipped or is_touchy(call, model, inputs):
            exact = {
                n: x.cpu().double() if x.is_floating_point() else x.cpu() for n, x in inputs.items()
            }
            expected = {call: calls.run(call, in_float64(model), exact)}
            del found[label, call]
            found |= compare(label, expected, in_float64(other), exact)
    return found


def accelerated(label, expected, model, inputs):
    if model.config._attn_implementation == "eager":
        expected = expected | calls.those_that_work([calls.with_weights], model, inputs)
    model.zero_grad()
    report = accelerate(other := calls.copy_of(model))
    found = compare(label, expected, other, inputs) if report.swapped else {}
    # These are changes for the better, where transformers' own code leaks.
    by_token = expected.get(calls.packed, {}).get("output 0", torch.empty(0)).shape[:2] == (1, 24)
    is_promised = by_token and len(inputs) == 1 and "packed documents" in str(report.swapped)
    # In transformers 5.17, a document that Doge runs alone sees its own future.
    is_promised &= model.config.model_type != "doge"
    if is_promised or isinstance(found.get((label, calls.packed)), dict):
        if not calls.is_apart(other, model, inputs, is_promised):
            found.setdefault((label, calls.packed), "the documents are mixed")
        elif isinstance(found.get((label, calls.packed)), dict):
            del found[label, calls.packed]
    if model.config.model_type == "rwkv":
        found = {key: x for key, x in found.items() if key[1] in (calls.plain, calls.labelled)}
    return settled(found, model, other, inputs), report


def by_name(cls, settings, model, expected, inputs, record_property):
    """It is refused, or gives the same."""
    try:
        other = build(cls, settings, model.device, attn_implementation="polykern")
    except ValueError as error:
        assert "can't serve" in str(error)
        record_property("refusal", str(error))
        return {}
    if "softcap" in str(settings):  # Which sdpa drops in transformers 5.17, and we apply.
        model = build(cls, settings, model.device, attn_implementation="eager")
        expected = calls.those_that_work([calls.plain, calls.packed, calls.cached], model, inputs)
    found = compare("by name", expected, other, inputs, NotImplementedError)
    return settled(found, model, other, inputs)


@torch.no_grad()
def reloaded(model, inputs, folder):
    def reload(path):
        model.save_pretrained(path)
        return type(model).from_pretrained(path).to(model.device)

    def outputs(model, inputs):
        return dict(enumerate(calls.floats_in(model(**inputs))))

    try:
        expected = {outputs: calls.run(outputs, model, inputs)}
        assert not compare("", expected, reload(folder / "floats"), inputs)
    except Exception:
        return {}
    quantize(model, "w8", calibration=[inputs]).undo()
    quantize(model, "w8")
    expected = {outputs: calls.run(outputs, model, inputs)}
    found = compare("quantised", expected, reload(folder / "quantised"), inputs)
    config = QuantizationConfig("w8")
    loaded = type(model).from_pretrained(folder / "floats", quantization_config=config)
    found |= compare("quantised while loading", expected, loaded.to(model.device), inputs)
    dequantize(model)
    differences = compare("dequantised", expected, model, inputs)
    return found if differences and is_touchy(outputs, model, inputs) else found | differences


def test_nothing_changes(name, device, tmp_path, monkeypatch, record_property):
    # A few configurations would fetch a backbone's.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    try:
        cls, settings, model, inputs = small_architecture(name, device)
    except Unbuildable as error:
        assert name not in ALWAYS, error
        pytest.skip(f"{name}: {error}")

    kinds = [calls.plain, calls.padded, calls.packed, calls.cached, calls.cached_statically]
    kinds += [calls.labelled, calls.replayed] * model.can_generate()
    expected = calls.those_that_work(kinds, model, inputs)
    found, report = accelerated("accelerated", expected, model, inputs)
    record_property("calls", [call.__name__ for call in expected])
    record_property("report", str(report))
    record_property(
        "operators", sorted({x for y in report.swapped.values() for x in y.split(", ")})
    )

    if model.config._attn_implementation != "eager" and "attention" in str(report.swapped):
        eager = build(cls, settings, device, attn_implementation="eager")
        before = calls.those_that_work([calls.plain, calls.padded], eager, inputs)
        found |= accelerated("eager", before, eager, inputs)[0]
    found |= by_name(cls, settings, model, expected, inputs, record_property)
    found |= reloaded(model, inputs, tmp_path)
    assert not found, "; ".join(
        f"{x}, {call.__name__}: {str(y)[:200]}" for (x, call), y in found.items()
    )
