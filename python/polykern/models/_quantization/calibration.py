"""Runs a model on sample batches, one block at a time, to learn its layers' inputs.

A block is an item of an outermost list of modules, or else a layer by itself. One pass of the model
records each block's arguments. Where a block's input is its predecessor's output, that is only
noted, and filled in once the predecessor is quantised. Where it is not, the model is run again up
to there. So memory holds one block's inputs and moments, and no architecture is assumed.
"""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm.auto import tqdm

from polykern._arguments import type_name
from polykern._operator import Tensor
from polykern.models._quantization.choosing import Target
from polykern.models._quantization.moments import Moments
from polykern.torch._private import tree_flatten, tree_map_only, tree_unflatten

# Quantises a weight, given the moments for each of its matrices.
Convert = Callable[[Target, list[Moments]], None]
_BATCHES = "an iterable of batches, each a tensor, or a tuple or mapping of the model's arguments"


class _Stop(BaseException):
    """Ends a pass early, whatever errors the model catches."""


class _Call(NamedTuple):
    """A block's flattened arguments. `sources` says which are which of the previous outputs."""

    block: Any
    leaves: list[Any]
    structure: Any
    first: int
    sources: dict[int, int]


class _Batch:
    def __init__(self, number: int, inputs: Any, device: torch.device) -> None:
        if isinstance(inputs, Mapping):
            call: Any = (), dict(inputs)
        elif torch.is_tensor(inputs) or isinstance(inputs, tuple | list):
            call = (inputs,) if torch.is_tensor(inputs) else tuple(inputs), {}
        else:
            raise TypeError(
                f"quantize: calibration must be {_BATCHES}, got {type_name(inputs)} as a batch"
            )
        self.arguments, self.keywords = tree_map_only(torch.Tensor, lambda x: x.to(device), call)
        if "use_cache" in self.keywords:
            self.keywords["use_cache"] = False
        self.number, self.is_finished = number, False
        self.calls: deque[_Call] = deque()

    def record(self, model: Any, pending: Mapping[Any, object]) -> None:
        """From the first pending block that it reaches, for as long as each feeds the next."""
        calls = self.calls = deque()
        outputs: list[Any] = []
        places: dict[tuple[int, int] | None, int] = {}
        caches: dict[int, Any] = {}

        def unused(x: Any) -> Any:
            if _is_cache(x) and id(x) not in caches:
                caches[id(x)] = deepcopy(x)
            return caches.get(id(x), x)

        def before(block: Any, *call: Any) -> None:
            leaves, structure = tree_flatten(call)
            first = next((i for i, x in enumerate(leaves) if torch.is_tensor(x)), None)
            sources = {
                i: places[_identity(x)] for i, x in enumerate(leaves) if _identity(x) in places
            }
            is_repeated = any(x.block is block for x in calls)
            if first is None or is_repeated or (calls and first not in sources):
                raise _Stop
            leaves = [None if i in sources else unused(x) for i, x in enumerate(leaves)]
            if not calls:
                leaves[first] = leaves[first].clone()
            calls.append(_Call(block, leaves, structure, first, sources))
            if len(calls) == len(pending):
                raise _Stop

        def after(_: Any, __: Any, output: Any) -> None:
            outputs[:] = tree_flatten(output)[0]  # So that no other tensor takes their ids.
            places.clear()
            places.update({_identity(x): i for i, x in enumerate(outputs) if _identity(x)})

        with ExitStack() as hooks, suppress(_Stop):
            for block in pending:
                hooks.enter_context(
                    block.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                )
                hooks.enter_context(block.register_forward_hook(after))
            try:
                model(*self.arguments, **self.keywords)
            except Exception as error:
                raise ValueError(
                    f"quantize: calibration must hold the model's inputs, but batch {self.number} "
                    f"raises {type(error).__name__}: {error}"
                ) from error
        self.is_finished = not calls

    def run(self) -> Any:
        """Its next block, which may write to its input."""
        call = self.calls[0]
        own = {call.first, *call.sources}
        leaves = [x.clone() if i in own else x for i, x in enumerate(call.leaves)]
        leaves = [deepcopy(x) if _is_cache(x) else x for x in leaves]
        arguments, keywords = tree_unflatten(leaves, call.structure)
        return call.block(*arguments, **keywords)

    def advance(self) -> None:
        if len(self.calls) > 1:
            following, outputs = self.calls[1], tree_flatten(self.run())[0]
            for place, source in following.sources.items():
                following.leaves[place] = outputs[source]
        self.calls.popleft()

    def real_rows(self, x: Tensor) -> Tensor:
        """Without padding, where x has a row for each token."""
        mask, rows = self.keywords.get("attention_mask"), x.reshape(-1, x.shape[-1])
        is_flat = torch.is_tensor(mask) and mask.ndim == 2
        if is_flat and x.shape[:-1] in (mask.shape, (mask.numel(),)):
            return rows[mask.to(x.device).flatten().bool()]
        return rows


def _is_cache(x: Any) -> bool:
    """Some models make one though they are told not to."""
    return hasattr(x, "get_seq_length")


def _identity(x: Any) -> tuple[int, int] | None:
    """It changes if the tensor is written to."""
    return (id(x), x._version) if torch.is_tensor(x) and not x.is_inference() else None


def calibrate(model: Any, targets: list[Target], calibration: Any, convert: Convert) -> None:
    if isinstance(calibration, Mapping | str | torch.Tensor) or not isinstance(
        calibration, Iterable
    ):
        raise TypeError(f"quantize: calibration must be {_BATCHES}, got {type_name(calibration)}")
    device = next((x.device for x in model.parameters() if not x.is_meta), torch.device("cpu"))
    pending: dict[Any, list[Target]] = {}
    for target in targets:
        pending.setdefault(_block_of(model, target.path), []).append(target)

    with _evaluating(model):
        batches = [_Batch(number, x, device) for number, x in enumerate(calibration)]
        if not batches:
            raise ValueError("quantize: calibration must hold a batch, got none")
        with tqdm(desc="Calibrating", total=len(targets), unit="weight") as progress:
            while pending:
                block, ready = _next_block(model, batches, pending)
                moments = _gather(pending.pop(block), ready)
                while moments:
                    convert(*moments.popitem())
                    progress.update()
                for batch in ready:
                    batch.advance()


def _next_block(
    model: Any, batches: list[_Batch], pending: Mapping[Any, object]
) -> tuple[Any, list[_Batch]]:
    """With the batches that have come to it. Blocks that none reaches are last."""
    for batch in batches:
        if not batch.is_finished and not (batch.calls and batch.calls[0].block in pending):
            batch.record(model, pending)
    reached = {x.calls[0].block for x in batches if x.calls}
    block = next(x for x in pending if x in reached or not reached)
    return block, [x for x in batches if x.calls and x.calls[0].block is block]


def _gather(targets: list[Target], batches: list[_Batch]) -> dict[Target, list[Moments]]:
    moments = {}
    for target in targets:
        *stack, _, size = target.weight.shape
        device = getattr(target.weight.module, target.weight.name).device
        moments[target] = [Moments(size, device) for _ in range(prod(stack))]
    by_weight = {(x.weight.module, x.weight.name): moments[x] for x in targets}

    def note(batch: _Batch, kind: Any, module: Any, arguments: Any, keywords: Any) -> None:
        call = inspect.signature(type(module).forward).bind(module, *arguments, **keywords)
        tensors = [batch.real_rows(x) for x in call.args[1:]]
        for name, number, x in kind.products_in(module, *tensors):
            by_weight[module, name][number].add(x)

    for batch in batches:
        with ExitStack() as hooks:
            for module, kind in {x.weight.module: x.weight.kind for x in targets}.items():
                hook = partial(note, batch, kind)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            batch.run()
    return moments


def _block_of(model: Any, path: str) -> Any:
    module, is_item = model, False
    for name in path.split("."):
        is_item = isinstance(module, nn.ModuleList | nn.Sequential)
        module = module.get_submodule(name)
        # A container has no call of its own, and a list inside an item may hold the real blocks.
        if is_item and not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            break
    return module


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """A block is run twice on each batch, which a cache would remember."""
    modes = [(module, module.training) for module in model.modules()]
    configs = [vars(module).get("config") for module in model.modules()]
    caching = [x for x in configs if getattr(x, "use_cache", None) is True]
    try:
        model.eval()
        for config in caching:
            config.use_cache = False
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for config in caching:
            config.use_cache = True
        for module, training in modes:
            module.training = training
