"""polykern/c_api.h through ctypes."""

import ctypes as c
from pathlib import Path

import torch

import polykern

INPUT, OUTPUT, BOOL, INT, FLOAT = range(5)
UNKNOWN, MAX_RANK = -1, 6


def structure(base=c.Structure, **fields):
    return type("Structure", (base,), {"_fields_": list(fields.items())})


Sizes = c.POINTER(c.c_int64)
DLTensor = structure(
    data=c.c_void_p,
    device=c.c_int32 * 2,
    ndim=c.c_int32,
    dtype=c.c_uint8 * 4,
    shape=Sizes,
    strides=Sizes,
    byte_offset=c.c_uint64,
)
Value = structure(c.Union, tensor=c.POINTER(DLTensor), integer=c.c_int64, number=c.c_double)
Argument = structure(name=c.c_char_p, kind=c.c_int, value=Value)
Call = structure(
    name=c.c_char_p, arguments=c.POINTER(Argument), count=c.c_size_t, stream=c.c_void_p
)
Parameter = structure(name=c.c_char_p, kind=c.c_int, optional=c.c_int32)
Operator = structure(name=c.c_char_p, parameters=c.POINTER(Parameter), count=c.c_size_t)

library = c.CDLL(Path(polykern.__file__).parent / "lib" / "libpolykern.so.1")
library.polykern_operators.restype = c.POINTER(Operator)
library.polykern_last_error.restype = c.c_char_p
_operators = library.polykern_operators(c.byref(_count := c.c_size_t()))[: _count.value]
# The kind of each parameter of each operator.
KINDS = {
    op.name.decode(): {x.name.decode(): x.kind for x in op.parameters[: op.count]}
    for op in _operators
}


def dlpack(tensor, with_memory=True):
    codes = {torch.bfloat16: 4, torch.bool: 6, torch.uint8: 1}
    code = codes.get(tensor.dtype, 2 if tensor.is_floating_point() else 0)
    shape, strides = ((c.c_int64 * MAX_RANK)(*x) for x in (tensor.shape, tensor.stride()))
    data, device = tensor.data_ptr() if with_memory else None, (2 if tensor.is_cuda else 1, 0)
    return DLTensor(data, device, tensor.ndim, (code, 8 * tensor.itemsize, 1, 0), shape, strides)


def call(function, name, arguments, *rest, kinds=None):
    """Takes DLTensors and numbers by name, and raises as the Python module does."""
    kinds, array = KINDS.get(name, {}) | (kinds or {}), (Argument * len(arguments))()
    for argument, (key, value) in zip(array, arguments.items(), strict=True):
        argument.name, argument.kind = key.encode(), kinds.get(key, INT)
        if isinstance(value, DLTensor):
            argument.value.tensor = c.pointer(value)
        elif argument.kind == FLOAT:
            argument.value.number = value
        else:
            argument.value.integer = value
    status = getattr(library, f"polykern_{function}")(
        c.byref(Call(name.encode(), array, len(array))), *rest
    )
    if status:
        raise {1: ValueError, 2: TypeError}.get(status, RuntimeError)(
            library.polykern_last_error().decode()
        )


def workspace_bytes(name, arguments):
    call("workspace_bytes", name, arguments, c.byref(size := c.c_size_t()))
    return size.value


def run(name, arguments, workspace):
    call("run", name, arguments, c.c_void_p(workspace.data_ptr()), c.c_size_t(len(workspace)))
