"""KDA and the gated delta rule, on the layer's raw gates and with no copies of grouped heads."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

import polykern as pk
from polykern._operator import Tensor
from polykern.models._declining import decline, why_not_now
from polykern.models._hugging_face.documents import documents_for
from polykern.models._hugging_face.forget_gates import log_decay, mark_gate, run_gate
from polykern.models._hugging_face.projections import fuse_projections
from polykern.models._hugging_face.rule import (
    Rule,
    functions_in,
    functions_of,
    module_of,
    torch_function,
    why_replaced,
)
from polykern.models._probing import agrees, attempt, probing, sample
from polykern.models._report import Report
from polykern.models._rewriting import Source, expression, names_in, statements

_FUNCTIONS = r"(chunk|recurrent)_\w*delta_(rule|attention)$"
_SOFTPLUS_GATE = (
    r"-self\.A_log\.float\(\)\.exp\(\) \* F\.softplus\((.+)\.float\(\) \+ self\.dt_bias\)"
)
_WIDE = "its heads have over 256 channels"


def _recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    raw_gate: dict[str, Any] | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    dtype = torch.promote_types(query.dtype, torch.float32)
    state = None if initial_state is None else initial_state.to(dtype)
    inputs = query, key.to(query.dtype), value.to(query.dtype), g, beta
    run: Callable[..., tuple[Tensor, Tensor]] = partial(
        pk.kda,
        l2norm=use_qk_l2norm_in_kernel,
        output_final_state=output_final_state,
        **raw_gate or {},
    )
    rows, length = query.shape[:2]
    if (documents := documents_for(keywords, query, length)) is None:
        return run(*inputs, initial_state=state)

    offsets = documents.offsets_for(length).to(query.device)
    # A row's state passes into its first document, and out of its last.
    bounds = torch.searchsorted(offsets, torch.arange(rows + 1, device=query.device) * length)
    if state is not None:
        state = state.new_zeros(len(offsets) - 1, *state.shape[1:]).index_copy(
            0, bounds[:-1], state
        )
    out, state = run(*(x.flatten(0, 1) for x in inputs), initial_state=state, cu_seqlens=offsets)
    return out.view(value.shape), None if state is None else state[bounds[1:] - 1]


def _recur_or_decline(
    module: ModuleType,
    name: str,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /,
    *,
    g: Tensor,
    raw_gate: Any = None,
    **keywords: Any,
) -> Any:
    is_wide = max(key.shape[-1], value.shape[-1]) > 256
    if not (
        reason := why_replaced(module, name)
        or (_WIDE if is_wide else why_not_now(query, key, value, g))
    ):
        return _recur(query, key, value, g, raw_gate=raw_gate, **keywords)
    decline(layer, "kda", reason)
    if (copies := value.shape[2] // key.shape[2]) > 1:
        query, key = query.repeat_interleave(copies, 2), key.repeat_interleave(copies, 2)
    return getattr(module, name)(
        query, key, value, g=log_decay(g, **raw_gate) if raw_gate else g, **keywords
    )


@cache
def _passes_probe(function: Any) -> bool:
    with probing():
        (q, k, v), state = sample(3, 2, 5, 2, 8) / 3, sample(2, 2, 8, 8)
        for g in (-sample(2, 5, 2).abs(), -sample(2, 5, 2, 8).abs()):
            inputs: dict[str, Any] = {
                "g": g,
                "beta": sample(2, 5, 2).sigmoid(),
                "output_final_state": True,
            }
            calls: list[dict[str, Any]] = [
                inputs | {"use_qk_l2norm_in_kernel": True, "initial_state": state},
                inputs | {"initial_state": None},
            ]
            results = [(attempt(function, q, k, v, **x), _recur(q, k, v, **x)) for x in calls]
            if all(
                got and all(map(partial(agrees, tolerance=1e-3), got, ours))
                for got, ours in results
            ):
                return True
    return False


def _why_not(layer: Any, _: list[Any]) -> str | None:
    module, source = module_of(layer), Source(type(layer).forward)
    if any(getattr(layer, x, 0) > 256 for x in ("head_dim", "head_k_dim", "head_v_dim")):
        return _WIDE
    for call in _calls(source):
        if len(call.args) != 3 or not {"g", "beta"} <= {x.arg for x in call.keywords}:
            return "it passes other arguments than we know"
    for name in functions_of(layer, _FUNCTIONS):
        if reason := why_replaced(module, name):
            return str(reason)
        if not _passes_probe(torch_function(module, name)):
            return f"its {name} computes something else than ours"
    return None


def mark_gates(model: Any, report: Report) -> None:
    for name, layer in model.named_modules():
        for child_name, child in layer.named_children() if functions_of(layer, _FUNCTIONS) else ():
            if hasattr(child, "A_log"):
                mark_gate(report, f"{name}.{child_name}".lstrip("."), child)


def _calls(source: Source) -> list[ast.Call]:
    names = functions_in(source, _FUNCTIONS)
    return [call for call in source.calls() if ast.unparse(call.func) in names]


def _feeds_only(source: Source, statement: ast.stmt, name: str, uses: list[ast.expr]) -> bool:
    """Whether, after the statement, a variable and its slices along time go only to `uses`."""
    later = [
        x for x in ast.walk(source.tree) if getattr(x, "lineno", 0) > (statement.end_lineno or 0)
    ]
    names, allowed = {name}, {id(x) for x in ast.walk(ast.Tuple(uses))}
    for node in later:
        if isinstance(node, ast.Assign) and re.fullmatch(
            rf"torch\.tensor_split\({name}, \[\w+\], dim=1\)", ast.unparse(node.value)
        ):
            names |= set(names_in(*node.targets))
            allowed |= {id(x) for x in ast.walk(node)}
    is_slice = rf"({'|'.join(names)})(\[:, [^,]+, \.\.\.\])?"
    return all(re.fullmatch(is_slice, ast.unparse(x)) for x in uses) and all(
        id(x) in allowed for x in later if isinstance(x, ast.Name) and x.id in names
    )


def _rewrite(source: Source) -> None:
    if not (calls := _calls(source)):
        return
    gates = [x.value for call in calls for x in call.keywords if x.arg == "g"]
    edits = []
    for block in source.blocks():
        for statement in block:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    text = ast.unparse(value)
                case _:
                    continue
            if re.fullmatch(rf"{name}\.repeat_interleave\(.+, dim=2\)", text):
                if any(
                    _feeds_only(source, statement, name, [x.args[i] for x in calls]) for i in (0, 1)
                ):
                    edits.append((block, statement, "pass"))
            elif block is source.tree.body and _feeds_only(source, statement, name, gates):
                if found := re.fullmatch(_SOFTPLUS_GATE, text):
                    new = (
                        f"{found[1]}, dict(gate='softplus', A_log=self.A_log, dt_bias=self.dt_bias)"
                    )
                elif found := re.fullmatch(r"(self\.\w+)\((\w+)\)", text):
                    new = f"{source.use('run_gate', run_gate)}({found[1]}, {found[2]})"
                else:
                    continue
                edits.append((block, statement, f"{name}, polykern_gate = {new}"))
    for block, statement, text in edits:
        block[block.index(statement)] = statements(text)[0]
        for call in calls if "polykern_gate" in text else ():
            call.keywords.insert(0, ast.keyword("raw_gate", expression("polykern_gate")))

    for name in functions_in(source, _FUNCTIONS):
        source.redirect(name, partial(_recur_or_decline, source.module, name))
    for call in source.calls():
        if re.fullmatch(r"torch\.tensor_split\(\w+, \[\w+\], dim=1\)", text := ast.unparse(call)):
            call.func = ast.Name(source.use("split", _split))
        elif re.fullmatch(r"torch\.cat\(\w+, dim=1\)", text):
            call.func = ast.Name(source.use("cat", _cat))
    fuse_projections(source)


def _split(x: Tensor, places: list[int], dim: int) -> tuple[Tensor, ...]:
    """Even a slice of everything has its gradient copied."""
    first, rest = torch.tensor_split(x, places, dim)
    return x if first.shape == x.shape else first, rest


def _cat(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


RULE = Rule("kda", lambda layer: bool(functions_of(layer, _FUNCTIONS)), _why_not, _rewrite)
