"""The ways in which a model is called. Each gives tensors by name, to compare."""

import copy

import torch

from helpers.replaying import replaying
from sweep.architectures import floats_in
from sweep.inputs import FRAMES


def _step(model, inputs, real=None):
    """All outputs, and the gradients of the first at the positions that are not padding."""
    model.zero_grad()
    outputs = model(**inputs)
    if isinstance(outputs, dict):
        outputs = [x for name, x in outputs.items() if "attentions" not in name]
    outputs = floats_in(outputs)
    results = {f"output {i}": x.detach() for i, x in enumerate(outputs)}
    if tracked := [x for x in outputs if x.requires_grad]:
        weights = torch.randn(tracked[0].shape, generator=torch.Generator().manual_seed(2))
        weights = weights.to(tracked[0])
        if real is not None and weights.shape[:2] == real.shape:
            weights[real == 0] = 0
        tracked[0].backward(weights)
    grads = {f"grad {n}": x.grad for n, x in model.named_parameters() if x.grad is not None}
    return results | grads


def _with_padding(inputs, right=True):
    name = next(x for x in ("input_ids", "input_values", "input_features") if x in inputs)
    length = FRAMES if name == "input_features" else inputs[name].shape[-1]
    mask = torch.ones(2, length, dtype=torch.int64)
    if right:
        mask[0, 2 * length // 3 :] = 0
    if name == "input_ids":
        mask[1, : length // 4] = 0
    return inputs | {"attention_mask": mask.to(inputs[name].device)}


def plain(model, inputs):
    return _step(model, inputs)


def padded(model, inputs):
    inputs = _with_padding(inputs)
    return _step(model, inputs, inputs["attention_mask"])


def packed(model, inputs):
    inputs = {name: x[:1] for name, x in inputs.items()}
    positions = torch.tensor([[*range(10), *range(14)]], device=inputs["input_ids"].device)
    return _step(model, inputs | {"position_ids": positions, "use_cache": False})


@torch.no_grad()
def is_apart(ours, theirs, inputs, also_with_a_mask):
    """Whether the documents of `packed` give in our model what they give alone in theirs."""
    inputs = {name: x[:1] for name, x in inputs.items()}
    masks = [{}] + [{"attention_mask": torch.ones_like(inputs["input_ids"])}] * also_with_a_mask
    got = [packed(ours, inputs | mask)["output 0"] for mask in masks]
    parts = []
    for ids in inputs["input_ids"].split([10, 14], 1):
        own = {
            "input_ids": ids,
            "position_ids": torch.arange(ids.shape[1], device=ids.device)[None],
        }
        parts.append(floats_in(theirs(**inputs | own, use_cache=False))[0])
    return not any(differences({"": x}, {"": torch.cat(parts, 1)}) for x in got)


def labelled(model, inputs):
    return _step(model, inputs | {"labels": inputs["input_ids"].flip(1)})


def _generate(model, inputs, count=3, **options):
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    inputs = _with_padding(inputs, right=False) if "input_ids" in inputs else inputs
    options |= {
        "max_new_tokens": count,
        "min_new_tokens": count,
        "do_sample": False,
        "num_beams": 1,
    }
    made = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return {f"step {i}": x for i, x in enumerate(made.logits)}


def cached(model, inputs):
    return _generate(model, inputs)


def replayed(model, inputs):
    with replaying(model.device.type):
        return _generate(model, inputs, 6)


def cached_statically(model, inputs):
    return _generate(model, inputs, cache_implementation="static", disable_compile=True)


@torch.no_grad()
def with_weights(model, inputs):
    return dict(enumerate(floats_in(model(**inputs, output_attentions=True))))


def copy_of(model):
    """Some layers keep results of their last call, which `deepcopy` refuses."""
    values = [value for module in model.modules() for value in vars(module).values()]
    values += [x for value in values if isinstance(value, dict) for x in value.values()]
    return copy.deepcopy(
        model, {id(x): x.detach() for x in values if torch.is_tensor(x) and not x.is_leaf}
    )


def run(call, model, inputs):
    torch.manual_seed(3)
    # Some models write to their inputs.
    return call(model, {name: x.clone() for name, x in inputs.items()})


def those_that_work(calls, model, inputs):
    results = {}
    if model.device.type != "cpu":  # A bad index in the model's own code would end CUDA for good.
        on_cpu = copy_of(model).cpu(), {name: x.cpu() for name, x in inputs.items()}
        calls = those_that_work(calls, *on_cpu)
    for call in calls:
        try:
            results[call] = run(call, model, inputs)
        except Exception:
            continue
    return results


def differences(got, expected, tolerance=2e-3):
    """Gradients that are nothing beside the largest are only rounding, as for a key's bias."""
    if got.keys() != expected.keys():
        return {"names": sorted(map(str, got.keys() ^ expected.keys()))[:5]}
    norms = {name: x.nan_to_num(0, 0, 0).double().norm() for name, x in expected.items()}
    largest = max((x for name, x in norms.items() if "grad" in str(name)), default=0)
    found = {}
    for name, values in expected.items():
        if got[name].shape != values.shape or got[name].dtype != values.dtype:
            found[name] = (got[name].shape, got[name].dtype)
            continue
        gap = (got[name].double() - values)[values.isfinite()].norm()
        floor = max(1e-3 * largest, 1e-3) if "grad" in str(name) else 0
        if not gap <= tolerance * max(norms[name], floor):
            found[name] = float(gap / max(norms[name], floor))
    return found
