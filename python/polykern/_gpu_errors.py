"""Bad values that a GPU kernel found after its call had returned."""

import atexit
import sys

from polykern import _native


def raise_gpu_errors() -> None:
    """Raises ValueError if a kernel has found a bad index or gate since the last such error.

    Every call on a GPU begins with this. It does not wait, so synchronise first to hear of all the
    work that is queued.
    """
    _native.raise_gpu_errors()


@atexit.register
def _report_at_exit() -> None:
    try:
        raise_gpu_errors()
    except ValueError as error:
        print(f"polykern: {error}", file=sys.stderr)
