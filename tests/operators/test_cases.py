import textwrap
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import polykern as pk
from families import FORWARD_ONLY, kernels_for
from helpers.common import DIFFERENTIABLE, EVERYWHERE, arguments_of, run_python
from helpers.guarded import LAYOUTS, GuardedDriver
from polykern._check.cases import CASES
from polykern._check.compare import measure, misses


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_kernel_matches_the_reference(case, driver):
    for dtype in [dtype for dtype in case.dtypes if dtype in driver.dtypes()]:
        for kernel in kernels_for(case, driver.device, dtype):
            # float16 takes the same addresses as bfloat16.
            for edge in [None, "start", "end"][: 1 if dtype == "float16" else 3]:
                forced = nullcontext() if kernel in FORWARD_ONLY else pk.use_kernel(kernel)
                with forced, driver.memory.at_edge(edge):
                    assert not misses(measure(case, dtype, driver), dtype), (kernel, dtype, edge)


@pytest.mark.parametrize("edge", ["start", "end"])
def test_a_read_beside_a_tensor_at_an_edge_faults(edge, device):
    script = f"""
        import sys, torch
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from helpers.guarded import GuardedMemory
        with (memory := GuardedMemory(0)).at_edge({edge!r}):
            x = memory.empty((5,), torch.uint8, {device!r})
            print("inside", x.sum().item(), flush=True)
            beside = x.data_ptr() + (-1 if {edge!r} == "start" else 5)
            storage = torch._C._construct_storage_from_data_pointer(beside, x.device, 1)
            print("beside", x.new_empty(0).set_(storage).sum().item())
    """
    run = run_python("-c", textwrap.dedent(script), check=False)
    assert run.returncode and run.stdout.split() == ["inside", "635"]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_expected_kernel_is_chosen(case, driver):
    for dtype in {"float32", "bfloat16"} & set(case.dtypes):
        chosen = pk.explain(case.family.run, **arguments_of(case, driver, dtype)).kernel
        assert chosen == kernels_for(case, driver.device, dtype)[0]


@pytest.mark.parametrize(
    "layouts",
    [[layout] for layout in LAYOUTS] + [LAYOUTS],
    ids=[*(layout.__name__ for layout in LAYOUTS), "mixed"],
)
@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_views_match_the_reference(case, layouts, device, memory):
    driver = GuardedDriver(device, memory, layouts)
    for dtype in ("float32", "bfloat16"):
        for kernel in kernels_for(case, device) if device == "cpu" else [None]:
            with pk._kernel_choice.overriding(pk._kernel_choice.Override(kernel, None)):
                assert not misses(measure(case, dtype, driver), dtype), (kernel, dtype)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_gradients_of_stride_zero_equal_contiguous_ones(case, driver):
    arguments = arguments_of(case, driver, needs_grad=True)
    inputs = [x for x in arguments.values() if getattr(x, "requires_grad", False)]
    outputs = [x for x in case.family.run(**arguments).values() if x.requires_grad]
    ones = [torch.ones_like(x) for x in outputs]
    contiguous = torch.autograd.grad(outputs, inputs, ones, retain_graph=True)
    broadcast = torch.autograd.grad(sum(x.sum() for x in outputs), inputs)
    torch.testing.assert_close(broadcast, contiguous)


@pytest.mark.parametrize("case", EVERYWHERE, ids=str)
def test_index_widths_agree(case, driver):
    arguments = arguments_of(case, driver)

    def run_with(dtype):
        is_index = {
            n
            for n, x in arguments.items()
            if torch.is_tensor(x) and x.dtype in (torch.int32, torch.int64)
        }
        return case.family.run(
            **{n: x.to(dtype) if n in is_index else x for n, x in arguments.items()}
        )

    torch.testing.assert_close(
        run_with(torch.int32), run_with(torch.int64), rtol=0, atol=0, equal_nan=True
    )
