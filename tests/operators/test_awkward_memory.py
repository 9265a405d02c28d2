"""Tensors at odd addresses, shared between arguments, or empty with a huge axis."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import polykern as pk
from helpers.common import EVERYWHERE, arguments_of, run_script
from polykern._check.compare import measure, misses
from polykern._check.drivers import TorchDriver


def at_an_odd_address(values):
    """As in a checkpoint that is mapped from a file whose header has an odd length."""
    if not values.numel():
        return values
    buffer = bytearray(values.nbytes + 1)
    return torch.frombuffer(buffer, dtype=values.dtype, offset=1).view(values.shape).copy_(values)


class OddDriver(TorchDriver):
    def tensor(self, array, dtype, needs_grad=False):
        return at_an_odd_address(super().tensor(array, dtype)).detach().requires_grad_(needs_grad)


@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_tensors_at_odd_addresses_match_the_reference(case, cpu):
    assert not misses(measure(case, "float32", OddDriver()), "float32")


def test_tensors_at_odd_addresses_are_written_in_place(cpu):
    x, statistics = torch.randn(5, 4), torch.rand(4, 2)
    odd = at_an_odd_address(statistics)
    for running in (statistics, odd):
        pk.batch_norm(x, *running.unbind(1), training=True)
    assert torch.equal(odd, statistics)


def test_a_cache_that_is_only_read_may_be_shared_and_broadcast(device):
    q, cache = torch.randn(2, 1, 4, 16).to(device), torch.randn(1, 50, 2, 16).to(device)
    shared, lengths = cache.expand(2, -1, -1, -1), torch.tensor([5, 49], device=device)
    expected = pk.attention_decode(q, shared.clone(), shared.clone(), lengths)
    compiled = torch.compile(pk.attention_decode, backend="aot_eager", fullgraph=True)
    for decode in (pk.attention_decode, compiled):
        assert torch.equal(decode(q, shared, shared, lengths), expected)
    assert cache._version == 0
    with pytest.raises(ValueError, match="k_cache is written"):
        pk.attention_decode(q, shared, shared, lengths, k=q[:, :, :2], v=q[:, :, :2])


def test_a_read_only_array_serves_as_a_cache(cpu):
    q, cache = np.ones((2, 1, 1, 8), "f"), np.broadcast_to(np.float32(2), (2, 9, 1, 8))
    np.testing.assert_allclose(pk.attention_decode(q, cache, cache, np.array([3, 9])), 2)


def check_empty_tensors_with_huge_axes():
    """In each case, every pair of sizes in turn becomes 0 and 2^40, wherever they occur."""
    for case in EVERYWHERE:
        arguments = arguments_of(case, TorchDriver(), needs_grad=True)
        tensors = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
        sizes = {size for x in tensors.values() for size in x.shape}
        for empty, huge in itertools.permutations(sorted(sizes), 2):
            if any(huge in x.shape and empty not in x.shape for x in tensors.values()):
                continue
            if any(x.shape.count(huge) > 1 for x in tensors.values()):
                continue
            changed = {
                name: x.new_empty(
                    [{empty: 0, huge: 2**40}.get(n, n) for n in x.shape]
                ).requires_grad_(x.requires_grad)
                for name, x in tensors.items()
                if empty in x.shape
            }
            print(case, empty, huge, flush=True)
            try:
                results = case.family.run(**arguments | changed).values()
                if tracked := [x for x in results if x.requires_grad]:
                    torch.autograd.backward(tracked, [torch.ones_like(x) for x in tracked])
            except (ValueError, RuntimeError) as error:
                assert re.search(r"^\w+: \w+ must|allocate|overflow", str(error)), error


def test_an_empty_tensor_with_a_huge_axis_returns_or_is_refused_at_once(cpu):
    script = f"""
        import runpy, signal, sys
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        signal.alarm(120)
        runpy.run_path({__file__!r})["check_empty_tensors_with_huge_axes"]()
    """
    assert len(run_script(script).splitlines()) > 100
