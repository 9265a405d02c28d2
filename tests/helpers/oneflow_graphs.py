"""Runs a function in an nn.Graph, for test_oneflow_graphs.py and for each rank."""

import numpy as np
import oneflow as flow

from helpers.common import EVERYWHERE
from polykern._check.compare import dtype_of, expected, misses, relative_error


class Calling(flow.nn.Module):
    def __init__(self, function, parameters=None, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in (parameters or {}).items():
            self.register_parameter(name, flow.nn.Parameter(tensor.detach()))
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Graph(flow.nn.Graph):
    """With a rate, the module returns its loss first, and each run takes a step of SGD."""

    # Ranks keep theirs, since ending a graph is a collective step in which one has aborted.
    kept = None

    def __init__(self, module, rate=None, checkpointing=False):
        super().__init__()
        if Graph.kept is not None:
            Graph.kept.append(self)
        self.module, self.trains = module, rate is not None
        self.module.to(flow.nn.graph.GraphModule).activation_checkpointing = checkpointing
        if self.trains:
            self.add_optimizer(flow.optim.SGD(module.parameters(), rate))

    def build(self, *inputs):
        results = self.module(*inputs)
        if self.trains:
            results[0].backward()
        return results


def graph_cases():
    """Those that write to copies of their arguments are left out, since a graph refuses that."""

    def writes(case):
        return case.family.name.endswith("_decode") or "training" in case.name

    return [case for case in EVERYWHERE if not writes(case)]


def misses_in_a_graph(case, driver, checkpointing=False):
    """Gradients are read off one step of the zeros that are added to the arguments."""
    family, rate = case.family, 1.0
    arguments, outputs, output_grads, grads = expected(case, "float32")
    tensors = {
        name: driver.tensor(x, dtype_of(case, name, x, "float32"))
        for name, x in arguments.items()
        if isinstance(x, np.ndarray)
    }
    tracked = {f"shift_{x}": flow.zeros_like(tensors[x]) for x in family.tracked(arguments)}
    weights = {f"weight_{name}": driver.tensor(x, "float32") for name, x in output_grads.items()}

    def call(module):
        given = {name: getattr(module, name) for name in tensors}
        given |= {name[6:]: given[name[6:]] + getattr(module, name) for name in tracked}
        results = family.run(**(arguments | given))
        used = [name for name in output_grads if tracked and name not in case.unused]
        loss = sum(
            (results[name] * flow._C.identity(getattr(module, f"weight_{name}"))).sum()
            for name in used
        )
        return [loss] * bool(tracked) + [results[name] for name in outputs]

    module = Calling(call, tracked, **tensors, **weights)
    results = Graph(module, rate if tracked else None, checkpointing)()[bool(tracked) :]
    errors = {}
    for (name, output), result in zip(outputs.items(), results, strict=True):
        got = family.parts(name, driver.array(result))
        errors |= {
            part: relative_error(got[part], x) for part, x in family.parts(name, output).items()
        }
    for name in tracked:
        errors[name] = relative_error(-driver.array(getattr(module, name)), grads[name[6:]])
    return misses(errors, "float32")
