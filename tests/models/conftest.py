import sys

import pytest
import torch

import polykern as pk


def is_probing():
    frame = sys._getframe()
    while frame and frame.f_code.co_name not in ("_recognise", "_passes_probe"):
        frame = frame.f_back
    return frame is not None


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of our functions."""
    calls = {}

    def watch(name, function):
        def watched(*tensors, **options):
            if torch.compiler.is_dynamo_compiling() or not is_probing():
                calls.setdefault(
                    "moe" if name in ("moe_permute", "moe_experts") else name, []
                ).append(options)
            return function(*tensors, **options)

        monkeypatch.setattr(pk, name, watched)

    names = ("wkv", "rope", "attention", "moe_permute", "kda", "batch_norm", "causal_conv1d", "glu")
    for name in (
        *names,
        "moe_experts",
        "moe_route",
        "rms_norm",
        "layer_norm",
        "cross_entropy",
        "linear_cross_entropy",
    ):
        watch(name, getattr(pk, name))
    return calls
