"""RWKV's recurrence, and its padding mask, which transformers' own code ignores."""

from __future__ import annotations

import ast
from functools import partial
from types import ModuleType
from typing import Any

import torch

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, why_not_now
from polykern.models._hugging_face.rule import Rule, functions_of, module_of, why_replaced
from polykern.models._rewriting import Source, expression, statements
from polykern.models._swapping import names_in_forward, own_forward

_FUNCTION, _MODULE = "rwkv_linear_attention", "transformers.models.rwkv.modeling_rwkv"
_PREFACE = """
outputs = {}(self, input_ids, attention_mask, inputs_embeds, state, use_cache, return_dict,
    output_attentions=output_attentions, output_hidden_states=output_hidden_states)
if outputs is not None:
    return outputs
attention_mask = None
"""


def _wkv(
    module: ModuleType,
    layer: Any,
    time_decay: Tensor,
    time_first: Tensor,
    key: Tensor,
    value: Tensor,
    state: tuple[Tensor, ...] | None = None,
    return_state: bool = False,
) -> Any:
    if reason := why_replaced(module, _FUNCTION) or why_not_now(time_decay, key, value):
        decline(layer, "wkv", reason)
        return getattr(module, _FUNCTION)(time_decay, time_first, key, value, state, return_state)
    dtype = torch.promote_types(key.dtype, torch.float32)
    before = None if state is None else torch.stack(state, 1).to(dtype)
    y, after = pk.wkv(time_decay, time_first, key, value, before)
    return y, after.unbind(1) if return_state or state is not None else None


def _why_not_wkv(layer: Any, _: list[Any]) -> str | None:
    if (module := module_of(layer)).__name__ != _MODULE:
        return f"that of {module.__name__} may differ from ours"
    if type(layer).extract_key_value is not module.RwkvSelfAttention.extract_key_value:
        return "it has an extract_key_value of its own"
    reason: str | None = why_replaced(module, _FUNCTION)
    return reason


def _rewrite_wkv(source: Source) -> None:
    if _FUNCTION not in source.names:
        return
    source.redirect(_FUNCTION, partial(_wkv, source.module))
    mixing = Source(source.module.RwkvSelfAttention.extract_key_value)
    _keep_rows_apart(mixing)
    for call in source.calls():
        if ast.unparse(call.func) == "self.extract_key_value":
            call.func = ast.Name(source.use("extract_key_value", mixing.function()))
            call.args.insert(0, ast.Name("self"))


def _keep_rows_apart(source: Source) -> None:
    """For one token, transformers broadcasts every row's last input to every other row."""
    for node in ast.walk(source.tree):
        if isinstance(node, ast.If) and ast.unparse(node.test).startswith("hidden.size(1) == 1"):
            for line in node.body:
                if isinstance(line, ast.Assign) and ast.unparse(line.value).endswith("layer_id]"):
                    line.value = expression(f"{ast.unparse(line.value)}[:, None]")


def _skip_padding(
    model: Any, mask: Tensor, x: Tensor, state: Any, keeps_state: bool, **options: Any
) -> Any:
    """Runs each row's real tokens first, and puts the results back in their places."""
    real = mask[:, -x.shape[1] :].to(x.device).bool()
    order = real.argsort(dim=1, descending=True, stable=True)
    x = x.take_along_dim(order[..., None], 1)
    run = partial(model._own_forward, use_cache=keeps_state, return_dict=True, **options)
    if not keeps_state and state is None:
        outputs = run(inputs_embeds=x)
    else:
        outputs = _run_by_length(model, run, x, real.sum(1), state)

    places = order.argsort(1)[..., None]
    for name, value in list(outputs.items()):
        if name != "state":
            is_one = torch.is_tensor(value)
            back = [y.take_along_dim(places, 1) for y in ([value] if is_one else value)]
            outputs[name] = back[0] if is_one else tuple(back)
    return outputs


def _run_by_length(model: Any, run: Any, x: Tensor, lengths: Tensor, state: Any) -> Any:
    """A state is taken after a call's last step, so each call ends where some row does."""
    pieces, start = [], 0
    for end in sorted({*lengths.tolist(), x.shape[1]} - {0}):
        before = state or _initial_state(model, x)
        pieces.append(run(inputs_embeds=x[:, start:end], state=[part.clone() for part in before]))
        is_live, start = (lengths >= end)[:, None, None], end
        state = [
            torch.where(is_live, new, old)
            for new, old in zip(pieces[-1].state, before, strict=True)
        ]
    outputs = pieces[0]
    for name, value in list(outputs.items()):
        parts = [piece[name] for piece in pieces]
        if name == "state":
            outputs[name] = state
        elif torch.is_tensor(value):
            outputs[name] = torch.cat(parts, 1)
        else:
            outputs[name] = tuple(torch.cat(layer, 1) for layer in zip(*parts, strict=True))
    return outputs


def _initial_state(model: Any, x: Tensor) -> list[Tensor]:
    shape = (len(x), model.config.hidden_size, model.config.num_hidden_layers)
    sums = [x.new_full(shape, value, dtype=torch.float32) for value in (0, 0, -1e30)]
    return [x.new_zeros(shape), x.new_zeros(shape), *sums]


def _padded(
    model: Any,
    input_ids: Any,
    mask: Any,
    x: Any,
    state: Any,
    use_cache: Any,
    return_dict: Any,
    **options: Any,
) -> Any:
    """The model's outputs, or None if this call has no padding."""
    if mask is None or (input_ids is None) == (x is None):
        return None
    if use_cache is None:
        use_cache = model.config.use_cache and not model.training
    has_states = use_cache or state is not None
    length = (x if input_ids is None else input_ids).shape[1]
    if length == 1 and torch.compiler.is_compiling():
        return None
    if (has_states or not torch.compiler.is_compiling()) and mask[:, -length:].all():
        return None
    x = model.embeddings(input_ids) if x is None else x
    outputs = _skip_padding(model, mask, x, state, use_cache, **options)
    return (
        outputs
        if (model.config.return_dict if return_dict is None else return_dict)
        else outputs.to_tuple()
    )


def _has_padding(layer: Any) -> bool:
    is_rwkv = getattr(own_forward(type(layer)), "__module__", None) == _MODULE
    return is_rwkv and bool({"blocks", "rwkv", "time_shift"} & set(names_in_forward(type(layer))))


def _rewrite_padding(source: Source) -> None:
    _keep_rows_apart(source)
    for call in source.calls():
        if ast.unparse(call.func) == "self.rwkv" and "attention_mask" not in [
            x.arg for x in call.keywords
        ]:
            call.keywords.append(ast.keyword("attention_mask", expression("attention_mask")))
    if "blocks" in source.names:
        source.tree.body[:0] = statements(_PREFACE.format(source.use("padded", _padded)))


RULES = (
    Rule(
        "wkv", lambda layer: bool(functions_of(layer, f"^{_FUNCTION}$")), _why_not_wkv, _rewrite_wkv
    ),
    Rule("padding", _has_padding, lambda *_: None, _rewrite_padding),
)
