"""Bad values that a kernel found after its call had returned."""

import atexit
import sys
from collections.abc import Callable

from polykern import _native

# Each raises the errors of one way to run kernels.
sources: list[Callable[[], None]] = [_native.raise_gpu_errors]


def raise_gpu_errors() -> None:
    """Raises ValueError if a kernel has found a bad index or gate since the last such error.

    Every call on a GPU begins with this. It does not wait, so synchronise first to hear of all the
    work that is queued. It also reports on the kernels of OneFlow's graphs, on any device.
    """
    for source in sources:
        source()


@atexit.register
def _report_at_exit() -> None:
    try:
        raise_gpu_errors()
    except (ValueError, RuntimeError) as error:
        print(f"polykern: {error}", file=sys.stderr)
