"""Importing this readies every operator for Paddle, and for models that were saved with them."""

import warnings as _warnings

import paddle

import polykern
from polykern._adapters import BuildError as _BuildError
from polykern._dispatch import is_implicit_import as _is_implicit_import
from polykern.paddle import _adapter, _private, _saving, _shim  # noqa: F401

# Our Python runs as it is while a graph is traced, so Paddle need not rewrite it.
paddle.jit.ignore_module([polykern])
_private.never_translate(f"{polykern.__path__[0]}/", "<call of ", "<outputs of ")
_private.when_saving(keep=_saving.results_of_writes, change=_saving.protect_from_folding)

# Loading a saved model runs no Python of ours, so it can't wait. An eager call compiles nothing.
if _adapter.ADAPTER.path.exists() or not _is_implicit_import.get():
    try:
        _adapter.load()
    except _BuildError as _error:
        _warnings.warn(str(_error), stacklevel=2)
