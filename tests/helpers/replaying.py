"""Stands in for CUDA graphs on the CPU: a replay repeats the recorded operators, and no Python."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from polykern.models._hugging_face.generation import graphs
from polykern.torch._private import tree_flatten, tree_map_only, written_by


def _tensors(tree):
    return [x for x in tree_flatten(tree)[0] if torch.is_tensor(x)]


class _Tape(graphs.PrimitiveMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def run(self, op, arguments, keywords):
        self.overwritten += [(x, x.clone()) for x in written_by(op, arguments, keywords)]
        result = op(*arguments, **keywords)
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            # Aliases keep their shapes and addresses, whatever happens to the tensors later.
            kept = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, keywords, result))
            self.calls.append((op, *kept))
        return result


class CpuRecorder:
    def __init__(self, device):
        self.device = device

    def serves(self, device):
        return True

    def record(self, step):
        with _Tape() as tape:
            outputs = step()
        for x, before in reversed(tape.overwritten):
            x.copy_(before)
        calls = tape.calls

        def replay():
            for op, arguments, keywords, result in calls:
                fresh = _tensors(op(*arguments, **keywords))
                for old, new in zip(_tensors(result), fresh, strict=True):
                    old.copy_(new)
            return outputs

        return replay


@contextmanager
def replaying(device):
    """Gives the counts of the captures and the replays on the device."""
    counts = {"captures": 0, "replays": 0}

    class Counting(graphs.RECORDERS.get(device, CpuRecorder)):
        def record(self, step):
            replay = super().record(step)
            counts["captures"] += 1

            def counted():
                counts["replays"] += 1
                return replay()

            return counted

    with patch.dict(graphs.RECORDERS, {device: Counting}):
        yield counts
