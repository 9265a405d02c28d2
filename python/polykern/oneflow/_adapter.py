"""Builds, loads and calls the operator of `native/oneflow`."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import oneflow as flow
from oneflow._oneflow_internal import TensorTuple, one
from oneflow.framework.tensor_tuple_util import convert_to_tensor_tuple
from oneflow.version import __git_commit__

from polykern import _gpu_errors
from polykern._adapters import SOURCES, Adapter, BuildError
from polykern._operator import Tensor, Tensors

# The adapter declares a function of OneFlow's itself, so it suits no other build.
_VERSION, _COMMIT = "0.9.0", "381b12c"
_EXCEPTIONS = {1: ValueError, 2: TypeError}


def _flags(scratch: Path) -> list[str]:
    if not (flow.__version__.startswith(_VERSION) and __git_commit__.startswith(_COMMIT)):
        raise BuildError(
            f"polykern: nn.Graph needs OneFlow {_VERSION} ({_COMMIT}), got {flow.__version__} "
            f"({__git_commit__}). Run `pip install oneflow=={_VERSION}`."
        )
    package = Path(flow.__file__).parent
    # Its folder of headers also holds an old copy of the system's, which must not be found.
    for name in ("oneflow", "google", "llvm", "llvm-c", "half.hpp", "glog-build/glog"):
        (scratch / Path(name).name).symlink_to(package / "include" / name)
    libraries = [
        library
        for name in ("oneflow", "of_protoobj", "protobuf")
        for library in package.with_suffix(".libs").glob(f"lib{name}-*")
    ]
    return [
        *("-isystem", str(scratch), "-isystem", str(SOURCES / "oneflow")),
        *("-D_GLIBCXX_USE_CXX11_ABI=0", "-DHALF_ENABLE_CPP11_USER_LITERALS=0"),
        # OneFlow does not export its glog.
        *(str(package / "include/glog-build/libglog.a"), "-Wl,--exclude-libs,ALL"),
        *map(str, libraries),
    ]


ADAPTER = Adapter("oneflow", flow.__version__, _flags)


@cache
def load() -> ctypes.PyDLL:
    library = ctypes.PyDLL(str(ADAPTER.build()))
    _gpu_errors.sources.append(raise_kernel_errors)
    return library


def _call(function: Any, *arguments: Any) -> None:
    message = ctypes.c_char_p()
    if status := function(*arguments, ctypes.byref(message)):
        raise _EXCEPTIONS.get(status, RuntimeError)((message.value or b"").decode())


def raise_kernel_errors() -> None:
    """A kernel runs after its call has returned, so it leaves its error for this."""
    _call(load().polykern_oneflow_take_error)


def expression(
    description: str,
    inputs: int,
    outputs: int,
    written: Sequence[int],
    splits: Sequence[int],
    gpu: int,
) -> Any:
    load()
    builder = one.OpBuilder("polykern").input("in", inputs)
    if outputs:
        builder.output("out", outputs)
    builder.attr("description", f'at_string: "{description}"').attr("gpu", f"at_int32: {gpu}")
    for name, numbers in (("written", written), ("splits", splits)):
        builder.attr(name, f"at_list_int32 {{ val: {list(numbers)} }}")
    return builder.build()


def dispatch(expression: Any, inputs: Sequence[Tensor], outputs: int) -> Tensors:
    results = TensorTuple()
    objects = map(ctypes.py_object, (expression, convert_to_tensor_tuple(list(inputs)), results))
    _call(load().polykern_oneflow_dispatch, *objects, outputs)
    return tuple(results)
