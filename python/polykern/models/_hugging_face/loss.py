"""A language model's loss, fused with its output layer."""

from __future__ import annotations

import ast
import inspect
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.loss import loss_utils

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, why_not_now
from polykern.models._hugging_face.rule import Rule, why_replaced
from polykern.models._logits import Logits, deferred_linear
from polykern.models._rewriting import Source, names_in
from polykern.models._swapping import is_plain_linear, names_in_forward, own_forward

_OPERATOR = "linear_cross_entropy"
_OTHER_LOSS = "its loss function is not transformers' one for causal models"


def _is_causal_loss(function: Any) -> bool:
    is_replaced = why_replaced(loss_utils, "fixed_cross_entropy") or why_replaced(
        loss_utils, "ForCausalLMLoss"
    )
    return function is loss_utils.ForCausalLMLoss and not is_replaced


def _project(model: Any, labels: Any, head: Any, x: Any) -> Tensor:
    """Calls the output layer, or puts that off if a loss follows that can do without it."""
    if (
        labels is None
        or not torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()
    ):
        return head(x)
    if not is_plain_linear(head) or type(x) is not torch.Tensor or x.is_meta or x.ndim < 2:
        return head(x)
    if (
        why_not_now(x, head.weight)
        or not _is_causal_loss(model.loss_function)
        or not head.weight.numel()
    ):
        return head(x)
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    if (
        x.is_inference()
        or (not is_cast and x.dtype != head.weight.dtype)
        or x.shape[-1] != head.in_features
    ):
        return head(x)
    dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
    return deferred_linear(x, head.weight, head.bias, dtype)


def _loss(model: Any, /, *arguments: Any, **keywords: Any) -> Tensor:
    function = model.loss_function
    logits = arguments[0] if arguments else keywords.get("logits")
    if reason := why_not_now(logits) if _is_causal_loss(function) else _OTHER_LOSS:
        decline(model, _OPERATOR, reason)
        return function(*arguments, **keywords)
    return _causal_loss(*arguments, **keywords)


def _causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    targets = shift_labels.to(logits.device).flatten()
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": "sum"}
    if (steps := _steps_if_deferred(logits)) and logits.shape[-1] == vocab_size:
        x, weight, bias, dtype = logits.product[:4]
        x = x.flatten(0, -2).to(dtype)
        total = pk.linear_cross_entropy(x, weight.to(dtype), targets, bias, **options, **steps)
    else:
        total = pk.cross_entropy(logits.reshape(-1, vocab_size), targets, **options)
    # With every label ignored this gives NaN, as torch's mean does.
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total.float() / (count.to(total.device) if torch.is_tensor(count) else count)


def _steps_if_deferred(logits: Tensor) -> dict[str, Any] | None:
    is_deferred = isinstance(logits, Logits) and not logits.values_if_any and logits.requires_grad
    return logits.as_options() if is_deferred else None


def _concerns(layer: Any) -> bool:
    if not isinstance(layer, PreTrainedModel) or "loss_function" not in names_in_forward(
        type(layer)
    ):
        return False
    has_labels = "labels" in inspect.signature(own_forward(type(layer))).parameters
    return has_labels and layer.can_generate()


def _why_not(model: Any, _: list[Any]) -> str | None:
    return None if _is_causal_loss(model.loss_function) else _OTHER_LOSS


def _rewrite(source: Source) -> None:
    for node in ast.walk(source.tree):
        if not isinstance(node, ast.Assign) or not any(
            "logits" in x for x in names_in(*node.targets)
        ):
            continue
        for call in ast.walk(node.value):
            match call:
                case ast.Call(ast.Attribute(ast.Name("self"), name) as head, [x], []) if (
                    "head" in name or "out" in name
                ):
                    call.func = ast.Name(source.use("project", _project))
                    call.args = [ast.Name("self"), ast.Name("labels"), head, x]
    for call in source.calls():
        if ast.unparse(call.func) == "self.loss_function":
            call.func = ast.Name(source.use("loss", _loss))
            call.args.insert(0, ast.Name("self"))


RULE = Rule(_OPERATOR, _concerns, _why_not, _rewrite)
