from typing import Any, Protocol

class CoreOperator(Protocol):
    fields: list[str]
    def run(self, shim: Any, values: tuple[Any, ...], kernel: str | None, /) -> None: ...
    def explain(
        self, shim: Any, values: tuple[Any, ...], kernel: str | None, /
    ) -> tuple[str, list[tuple[str, str]]]: ...

class GpuInfo:
    name: str
    architecture: str
    memory_bytes: int

class Info:
    back_ends: list[str]
    isas: list[str]
    threads: int
    gpus: list[GpuInfo]
    no_gpu_reason: str

version: str
operators: dict[str, CoreOperator]

def info() -> Info: ...
def raise_gpu_errors() -> None: ...
def mark_bfloat16(capsule: object, /) -> None: ...
def mark_bool(capsule: object, /) -> None: ...
