from typing import Any, Protocol

class TensorSignature:
    name: str
    condition: str
    meaning: str
    least_rank: str
    most_rank: str
    shape: str
    dtype: str
    model: str
    keeps_layout: bool

class NumberSignature:
    name: str
    least: str
    most: str
    choices: list[int]

class Signature:
    tensors: list[TensorSignature]
    numbers: list[NumberSignature]

class CoreOperator(Protocol):
    __name__: str
    fields: list[str]
    # For each field: its type, whether it is optional, whether it is written, and its default.
    kinds: tuple[tuple[str, bool, bool, object], ...]
    def signature(self) -> Signature: ...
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
