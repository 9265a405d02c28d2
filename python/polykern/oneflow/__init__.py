"""Importing this readies every operator for OneFlow, and installs those it once had built in."""

import operator as _operator

import oneflow

from polykern.oneflow import _shim  # noqa: F401
from polykern.ops import BUILT_INS as _BUILT_INS

for _path, _function in _BUILT_INS["oneflow"].items():
    _module, _, _name = _path.rpartition(".")
    setattr(_operator.attrgetter(_module)(oneflow), _name, _function)
