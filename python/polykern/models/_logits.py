"""An output layer's logits, as a tensor whose values are computed when they are first used."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from polykern._operator import Tensor
from polykern.torch._private import no_torch_function, tree_map_only

aten = torch.ops.aten

# What models do to their logits, and wrappers to a model's outputs. A step is one of these with
# its arguments.
Step = tuple[Any, tuple[Any, ...], dict[str, Any]]
_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_COPIES = (aten._to_copy.default, aten.clone.default)
_CHANGED = (
    "polykern: these logits were not computed, since the loss did not need them, and the output "
    "layer's weights or input have changed since. Use "
    "outputs.logits before that, for instance by keeping outputs.logits.detach()."
)


class Product(NamedTuple):
    """`linear(x, weight, bias)` in `dtype`, and what shows whether those have changed."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    versions: tuple[int, ...]
    edges: Tensor

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
        return cls(x, weight, bias, dtype, _versions(x, weight, bias), _edges(weight, bias))

    def check(self) -> None:
        is_freed = self.weight.untyped_storage().size() == 0  # As FSDP leaves it.
        if (
            is_freed
            or _versions(*self[:3]) != self.versions
            or not _are_same(self.edges, _edges(self.weight, self.bias))
        ):
            raise RuntimeError(_CHANGED)

    def compute(self) -> Tensor:
        self.check()
        with torch.no_grad(), torch.autocast(self.x.device.type, enabled=False):
            return torch.nn.functional.linear(
                *[None if x is None else x.to(self.dtype) for x in self[:3]]
            )


def _versions(*tensors: Tensor | None) -> tuple[int, ...]:
    return tuple(x._version for x in tensors if x is not None)


def _edges(weight: Tensor, bias: Tensor | None) -> Tensor:
    """A write through `.data` leaves the version as it was, so we keep a part of each row."""
    parts = [weight[:, 0], weight[0]] + [bias] * (bias is not None)
    return torch.cat([x.detach() for x in parts])


def _are_same(a: Tensor, b: Tensor) -> bool:
    return bool(a.device == b.device and torch.equal(a.view(torch.uint8), b.view(torch.uint8)))


class Logits(torch.Tensor):
    """To autograd it is an ordinary tensor. Any use but a step computes its values."""

    product: Product
    steps: tuple[Step, ...]
    values_if_any: list[Tensor]

    def __new__(cls, product: Product, steps: tuple[Step, ...], dtype: torch.dtype) -> Any:
        shape = (*product.x.shape[:-1], len(product.weight))
        logits = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=product.x.device)
        logits.product, logits.steps, logits.values_if_any = product, steps, []
        return logits

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        first, keywords = arguments[0], keywords or {}
        if isinstance(first, Logits) and function is aten.detach.default:
            alias = Logits(first.product, first.steps, first.dtype)
            alias.values_if_any = first.values_if_any
            return alias
        if (
            isinstance(first, Logits)
            and not first.values_if_any
            and _is_step(function, first, arguments[1:], keywords)
        ):
            step = (function, arguments[1:], keywords)
            return Logits(first.product, (*first.steps, step), keywords.get("dtype") or first.dtype)
        arguments, keywords = tree_map_only(Logits, Logits.computed, (arguments, keywords))
        return function(*arguments, **keywords)

    def computed(self) -> Tensor:
        """Its values, in a plain tensor with no gradient."""
        if not self.values_if_any:
            with torch.inference_mode(False):
                values = self.product.compute()
                for function, arguments, keywords in self.steps:
                    values = function(values, *arguments, **keywords)
            self.values_if_any.append(values)
        return self.values_if_any[0]

    def as_options(self) -> dict[str, float] | None:
        """The options of `linear_cross_entropy` that do what its steps do, if there are any."""
        scales = [1.0]  # Before and after a tanh.
        for function, arguments, _ in self.steps:
            if function is aten.tanh.default:
                scales.append(1.0)
            elif function in _SCALINGS:
                scales[-1] *= arguments[0] if function in _SCALINGS[:2] else 1 / arguments[0]
        if len(scales) == 1:
            return {"logit_scale": scales[0]}
        is_cap = len(scales) == 2 and scales[1] > 0
        return {"logit_scale": scales[0] * scales[1], "softcap": scales[1]} if is_cap else None

    def retain_grad(self) -> None:
        raise RuntimeError(
            "polykern: the fused loss has no gradient of its logits. A forward hook on the output "
            "layer turns the fusion off."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.computed().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    @property
    def data(self) -> Tensor:
        return self.computed().data


def _on_values(name: str) -> Any:
    return lambda self, *arguments, **keywords: getattr(self.computed(), name)(
        *arguments, **keywords
    )


# These do not go through the dispatcher, or show that the values will be wanted.
for _name in ("detach", "numpy", "tolist", "data_ptr", "untyped_storage", "__repr__", "__dlpack__"):
    setattr(Logits, _name, _on_values(_name))


def _is_step(
    function: Any, logits: Logits, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> bool:
    if function in _SCALINGS:
        return isinstance(arguments[0], int | float) and 1e-9 < abs(arguments[0]) < 1e9
    if function in _COPIES:
        dtype, device = (
            keywords.get("dtype") or logits.dtype,
            keywords.get("device") or logits.device,
        )
        return dtype in (logits.dtype, torch.float32, torch.float64) and device == logits.device
    return function is aten.tanh.default


class _Deferring(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return Logits(product, (), product.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (x, weight), needed, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        return (
            grad @ weight.to(grad.dtype) if needed[0] else None,
            rows.T @ x.flatten(0, -2).to(grad.dtype) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
            None,
        )


def deferred_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return _Deferring.apply(x, weight, bias, Product.of(x, weight, bias, dtype))
