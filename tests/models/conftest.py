import pytest

import polykern as pk


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of our functions."""
    calls = {}

    def watch(name, function):
        def watched(*tensors, **options):
            calls.setdefault(name.removesuffix("_permute"), []).append(options)
            return function(*tensors, **options)

        monkeypatch.setattr(pk, name, watched)

    for name in ("wkv", "rope", "attention", "moe_permute", "kda", "batch_norm"):
        watch(name, getattr(pk, name))
    return calls
