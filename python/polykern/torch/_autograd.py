"""Attaches an operator's declared gradient to torch's autograd."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from polykern import _kernel_choice
from polykern._operator import Attrs, Operator, Tensor, Tensors
from polykern.torch._private import is_under_torch_func

Runner = Callable[[Operator, Tensors, Attrs], Tensors]


def differentiate(
    op: Operator, inputs: Tensors, attrs: Attrs, run: Runner, run_backward: Runner
) -> Tensors:
    """Calls `run` below autograd, and records that `run_backward` gives the gradients."""
    op.check_differentiable([tensor is not None and tensor.requires_grad for tensor in inputs])
    if is_under_torch_func():
        raise NotImplementedError(f"{op.function} has no gradient under torch.func")
    outputs: Tensors = _apply_of(op)((attrs, run, run_backward), *inputs)
    return outputs


@cache
def _apply_of(op: Operator) -> Any:
    gradient = op.gradient
    assert gradient is not None
    constant = [i for i, spec in enumerate(op.outputs) if not spec.grad]

    def forward(ctx: Any, call: tuple[Attrs, Runner, Runner], *inputs: Tensor) -> Tensors:
        ctx.attrs, run, ctx.run_backward = call
        outputs = run(op, inputs, ctx.attrs)
        ctx.override = _kernel_choice.current.get()
        ctx.layouts = [(outputs[i].shape, outputs[i].dtype) for i in gradient.required]
        ctx.device = inputs[op.lead].device
        ctx.save_for_backward(*gradient.saved(inputs, outputs))
        ctx.mark_non_differentiable(*[outputs[i] for i in constant if outputs[i] is not None])
        ctx.set_materialize_grads(False)
        return outputs

    def backward(ctx: Any, *output_grads: Tensor) -> Tensors:
        grads = list(output_grads)
        for i, (shape, dtype) in zip(gradient.required, ctx.layouts, strict=True):
            if grads[i] is None:
                grads[i] = torch.zeros(shape, dtype=dtype, device=ctx.device)
        arguments = (ctx.run_backward, ctx.saved_tensors, tuple(grads), ctx.attrs)
        if ctx.override is None:
            return None, *gradient.run(*arguments)
        with _kernel_choice.overriding(ctx.override):
            return None, *gradient.run(*arguments)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    name = f"Polykern{op.name.title().replace('_', '')}"
    function = type(name, (torch.autograd.Function,), methods)
    # Function.apply itself only adds torch.func's handling, at several microseconds a call.
    return super(torch.autograd.Function, function).apply
