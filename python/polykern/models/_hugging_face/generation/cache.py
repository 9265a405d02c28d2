"""A cache at fixed addresses, which a step updates in place, in the stead of a `DynamicCache`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from functools import cache
from typing import Any

import torch
from transformers import cache_utils as theirs

from polykern._operator import Tensor

_LAYERS = ["Dynamic", "DynamicSlidingWindow", "Dummy", "LinearAttention"]
_LAYERS += ["LinearAttentionAndFullAttention", "LinearAttentionAndSlidingWindowAttention"]
_KNOWN = tuple(getattr(theirs, f"{name}Layer", None) for name in _LAYERS)
_USUAL = {*vars(theirs.DynamicCache()), "_is_user_defined"}
# A cache starts and ends at multiples of this, so that calls of similar lengths share a graph.
_GRAIN = 256


def why_not_cache(given: Any) -> str | None:
    if type(given) is not theirs.DynamicCache:
        return f"its cache is a {type(given).__name__}"
    if given.offloading or vars(given).keys() - _USUAL:
        return "its cache is offloaded, or holds more than its layers"
    for layer in given.layers:
        if type(layer) not in _KNOWN:
            return f"its cache has a {type(layer).__name__}"
        if getattr(layer, "record_past", False):
            return "its cache records past states"
        if _has_keys(layer) and layer.keys.ndim != 4:
            return "its cache's keys do not have four axes"
    lengths = {x.get_seq_length() for x in given.layers if _has_keys(x)}
    return "the layers of its cache differ in length" if len(lengths) > 1 else None


def _has_keys(layer: Any) -> bool:
    return isinstance(layer, theirs.DynamicLayer) and layer.get_seq_length() > 0


def length_of(given: Any) -> int:
    return next((x.get_seq_length() for x in given.layers if _has_keys(x)), 0)


def _states(layer: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where a recurrent layer's tensors are kept."""
    if isinstance(layer, theirs.LinearAttentionLayer):
        for place in layer.conv_states, layer.recurrent_states:
            yield from ((place, name) for name, x in place.items() if x is not None)
        if hasattr(layer, "cumulative_length_linear"):
            yield vars(layer), "cumulative_length_linear"


def _tensors_of(given: Any, has_keys: Callable[[Any], bool] = _has_keys) -> list[Tensor]:
    keys = [x for layer in given.layers if has_keys(layer) for x in (layer.keys, layer.values)]
    return keys + [place[name] for layer in given.layers for place, name in _states(layer)]


def _layout(layer: Any) -> Any:
    """All but its length."""
    keys = (layer.keys, layer.values) if _has_keys(layer) else ()
    states = [(name, place[name].shape, place[name].dtype) for place, name in _states(layer)]
    flags = copy(getattr(layer, "has_previous_state", None)), getattr(layer, "sliding_window", None)
    return type(layer), [(x.shape[:2], x.shape[3], x.dtype) for x in keys], states, flags


def _first_kept(layer: Any, length: int) -> int:
    return max(length - layer.sliding_window + 1, 0) if layer.is_sliding else 0


def _seen(mask: Tensor) -> Tensor:
    return mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask.bool()


def is_one_run(mask: Tensor) -> bool:
    """Whether each row sees one run of keys with all its heads, and adds nothing to them."""
    seen = _seen(mask) if mask.ndim == 4 else mask.bool()
    runs = seen[..., 0] + (seen[..., 1:] > seen[..., :-1]).sum(-1)
    is_plain = mask.ndim == 2 or not mask.is_floating_point() or not mask[seen].any()
    return mask[0].numel() == mask.shape[-1] and is_plain and bool((runs == 1).all())


class _FixedKeys:
    """Holds the keys and values of the positions from `offset` on."""

    keys: Tensor
    values: Tensor
    offset: int
    is_sliding: bool
    sliding_window: int
    owner: _Position

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        place = self.owner.within(self.offset)
        self.owner.updates += 1
        return self.keys.index_copy_(2, place, keys), self.values.index_copy_(2, place, values)

    def get_seq_length(self) -> Tensor:
        return self.owner.length[0]

    def get_mask_sizes(self, _: int) -> tuple[int, int]:
        return self.keys.shape[2], self.offset


def _has_fixed_keys(layer: Any) -> bool:
    return isinstance(layer, _FixedKeys)


@cache
def _with_fixed_keys(base: type) -> type:
    return type(base)(base.__name__, (_FixedKeys, base), {"_layer_type": None})


class _Position:
    """The length before the step, on the device, and what one step has worked out from it."""

    def __init__(self, device: torch.device) -> None:
        self.length = torch.zeros(1, dtype=torch.int64, device=device)
        self.begin_step()

    def begin_step(self) -> None:
        self.updates = self.attentions = 0
        self.places = {0: self.length}
        self.bounds: dict[tuple[int, Any], tuple[Tensor, Tensor]] = {}

    def within(self, offset: int) -> Tensor:
        if offset not in self.places:
            self.places[offset] = self.length - offset
        return self.places[offset]


class FixedCache(theirs.Cache):
    """While it serves a `DynamicCache`, that one holds views of it and so stays up to date."""

    is_compileable = True  # So that transformers always makes a mask.

    def __init__(self, given: Any, length: int, room: int, device: torch.device) -> None:
        self.position, self.capacity = _Position(device), -(-(length + room) // _GRAIN) * _GRAIN
        self._layouts = [_layout(layer) for layer in given.layers]
        super().__init__(layers=[self._like(layer, length) for layer in given.layers])
        self._keyed = [(i, x) for i, x in enumerate(self.layers) if _has_fixed_keys(x)]
        self.has_keys = bool(self._keyed)
        self._windows = {x.keys.data_ptr(): x for _, x in self._keyed if x.is_sliding}
        self._tensors = _tensors_of(self, _has_fixed_keys)
        self._lent: list[Tensor] = []
        self.has_plain_masks = False

    def _like(self, given: Any, length: int) -> Any:
        cls: Any = type(given)
        layer = object.__new__(_with_fixed_keys(cls) if _has_keys(given) else cls)
        vars(layer).update({n: dict(x) if type(x) is dict else x for n, x in vars(given).items()})
        for place, name in _states(layer):
            place[name] = torch.empty_like(place[name])
        if _has_keys(given):
            layer.owner = self.position
            layer.offset = _first_kept(given, length) // _GRAIN * _GRAIN
            # Each token's heads lie together, so that appending it writes one run.
            layer.keys, layer.values = (
                x.new_empty(len(x), self.capacity - layer.offset, *x.shape[1::2]).transpose(1, 2)
                for x in (given.keys, given.values)
            )
        return layer

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._tensors)

    def suits(self, given: Any, length: int, room: int) -> bool:
        """Latent attention's work follows the capacity, so it may not be far too large either."""
        return (
            length + room <= self.capacity <= 2 * length + 4 * _GRAIN + room
            and self._layouts == [_layout(layer) for layer in given.layers]
            and all(x.offset <= _first_kept(x, length) for _, x in self._keyed)
        )

    def load(self, given: Any, length: int) -> None:
        self.position.length.fill_(length)
        for i, layer in self._keyed:
            end = length - layer.offset
            for own, x in (
                (layer.keys, given.layers[i].keys),
                (layer.values, given.layers[i].values),
            ):
                own.zero_()[:, :, end - x.shape[2] : end] = x  # Hidden keys must be finite.
        for own, layer in zip(self.layers, given.layers, strict=True):
            for (place, name), (source, _) in zip(_states(own), _states(layer), strict=True):
                place[name].copy_(source[name])

    def lend(self, given: Any, length: int) -> None:
        for i, layer in self._keyed:
            to, first = given.layers[i], _first_kept(layer, length)
            to.keys = layer.keys.narrow(2, first - layer.offset, length - first)
            to.values = layer.values.narrow(2, first - layer.offset, length - first)
            if layer.is_sliding:
                to.cumulative_length = length
        for own, layer in zip(self.layers, given.layers, strict=True):
            for (source, name), (place, _) in zip(_states(own), _states(layer), strict=True):
                place[name] = source[name]
        self._lent = _tensors_of(given)

    def is_lent_to(self, given: Any) -> bool:
        """And nothing has changed that one since."""
        return list(map(id, _tensors_of(given))) == list(map(id, self._lent))

    def take_back(self, given: Any) -> None:
        """It gets copies."""
        storages = {x.untyped_storage().data_ptr() for x in self._tensors}
        for layer in given.layers:
            keys = [(vars(layer), name) for name in ("keys", "values") if _has_keys(layer)]
            for place, name in (*keys, *_states(layer)):
                if place[name].untyped_storage().data_ptr() in storages:
                    place[name] = place[name].clone(memory_format=torch.contiguous_format)

    def why_misused(self) -> str | None:
        """After a step."""
        if list(map(id, _tensors_of(self, _has_fixed_keys))) != list(map(id, self._tensors)) or any(
            _has_keys(x) for x in self.layers if not isinstance(x, _FixedKeys)
        ):
            return "it replaces the tensors in its cache"
        if self.position.attentions < self.position.updates:
            return "some of its attention is not ours, or has no mask"
        return None

    def bounds(self, mask: Tensor, keys: Tensor) -> tuple[Tensor, bool]:
        """`[B,2]`: the first key that each row's query sees, and the end of those."""
        layer, found = self._windows.get(keys.data_ptr()), self.position.bounds
        window = layer and (layer.offset + layer.sliding_window - 1)
        self.position.attentions += 1
        if (id(mask), window) not in found:
            seen = _seen(mask).flatten(1, 2).any(1).expand(len(keys), -1).to(torch.uint8)
            first, end = seen.argmax(1), seen.shape[1] - seen.flip(1).argmax(1)
            if layer:  # The usual cache would have dropped the older keys, whatever the mask says.
                first = first.maximum(self.position.length - window)
            found[id(mask), window] = mask, torch.stack([first, end], 1)
        return found[id(mask), window][1], self.has_plain_masks

    def look_at_masks(self) -> None:
        """After a step. If its masks said no more than their bounds, the next can do without."""
        self.has_plain_masks = all(is_one_run(x) for x, _ in self.position.bounds.values())
