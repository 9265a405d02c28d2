"""Builds and loads the custom operators of `native/paddle`."""

from __future__ import annotations

from functools import cache
from pathlib import Path

import paddle

from polykern._adapters import Adapter

_GPU_TYPE = "kDLROCM" if paddle.is_compiled_with_rocm() else "kDLCUDA"
_BUILD = _GPU_TYPE.removeprefix("kDL").lower() if paddle.is_compiled_with_cuda() else "cpu"


def _flags(_: Path) -> list[str]:
    package = Path(paddle.__file__).parent
    libraries = [*package.glob("libs/libphi*.so"), package / "libs/libcommon.so"]
    return [
        *("-isystem", str(package / "include"), "-DPADDLE_WITH_CUSTOM_KERNEL"),
        *(f"-DPOLYKERN_GPU_TYPE={_GPU_TYPE}", "-Wl,--no-as-needed", *map(str, libraries)),
    ]


ADAPTER = Adapter("paddle", f"{paddle.__version__}-{paddle.version.commit[:7]}-{_BUILD}", _flags)


@cache
def load() -> None:
    paddle.utils.cpp_extension.load_op_meta_info_and_register_op(str(ADAPTER.build()))
