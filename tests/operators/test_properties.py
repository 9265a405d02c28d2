"""Drawn calls: a right answer or a clear error, and never a crash. The draws are seeded."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import polykern as pk
from families import FAMILIES
from helpers.common import arguments_of
from helpers.guarded import LAYOUTS, GuardedDriver, contiguous
from helpers.spoiling import seeded, spoil
from polykern._check.compare import TOLERANCES, measure, misses, relative_error, rounded_arguments
from polykern._dispatch import shim_for
from polykern.ops.attention import ATTENTION

# Inputs are about 1 in size, and a drawn result may be a single number that cancels to nothing.
LEAST_NORM = 1.0


def least_norm(case, name):
    """Two of the experts' gradients sum a rounded term of that size for each channel or choice."""
    if not case.family.name.endswith("moe_experts"):
        return LEAST_NORM
    given = rounded_arguments(case, "float32")
    terms = {"grad weights": given["x"].shape[1], "grad gate_up_bias": given["experts"].size}
    return LEAST_NORM * max(terms.get(name, 1), 1) ** 0.5


def test_every_operator_is_drawn():
    others = {"GateReport", "amp", "explain", "use_kernel", "record_kda_gates", "kda_gate_report"}
    others.add("raise_gpu_errors")
    assert {name.split()[-1] for name in FAMILIES} == set(pk.__all__) - others


@pytest.mark.parametrize("family", FAMILIES)
@seeded(60)
@given(data=st.data())
def test_valid_calls_match_the_reference(family, device, memory, data):
    layouts = data.draw(st.lists(st.sampled_from([contiguous, *LAYOUTS]), min_size=1, max_size=3))
    driver, case = GuardedDriver(device, memory, layouts), data.draw(FAMILIES[family])
    dtype = data.draw(st.sampled_from([x for x in case.dtypes if x in driver.dtypes()]))
    assert not misses(measure(case, dtype, driver, least_norm=partial(least_norm, case)), dtype)


def as_array(x):
    if not torch.is_tensor(x):
        return x
    return (x.double() if x.is_floating_point() else x).numpy()


@pytest.mark.parametrize("family", FAMILIES)
@seeded(200)
@given(data=st.data())
def test_a_spoiled_argument_is_refused_or_computed_rightly(family, cpu, memory, data):
    case = data.draw(FAMILIES[family])
    arguments = arguments_of(case, GuardedDriver(cpu, memory))
    name = data.draw(st.sampled_from(sorted(set(arguments) - {"like"})))
    arguments[name] = spoil(data.draw, arguments[name])
    # The cases' own code copies these.
    copied = "cache" in name or (family, name) == ("kda_decode", "state")
    assume(torch.is_tensor(arguments[name]) or not copied)
    generator_state = torch.get_rng_state()
    try:
        results = case.family.run(**arguments)
    except (ValueError, TypeError) as error:
        assert re.match(rf"{family.split()[-1]}: \w+ ", str(error))
        return

    if name == "seed" and arguments[name] is None:
        # The reference needs the seed that the call drew.
        torch.set_rng_state(generator_state)
        arguments[name] = shim_for(ATTENTION, arguments["q"]).random_seed(arguments["q"])
    elif arguments[name] is None:
        del arguments[name]
    with np.errstate(all="ignore"):
        expected = case.family.reference(**{name: as_array(x) for name, x in arguments.items()})
    dtypes = {str(getattr(x, "dtype", "")).removeprefix("torch.") for x in arguments.values()}
    tolerance = max(TOLERANCES[dtype] for dtype in dtypes & set(TOLERANCES) | {"float32"})
    for output, whole in expected.items():
        got = case.family.parts(output, as_array(results[output]).astype(np.float64))
        for part, values in case.family.parts(output, whole).items():
            assert got[part].shape == values.shape
            # A spoiled index or size can reach the NaN that the cases keep in unused places.
            known = np.isfinite(values)
            assert relative_error(got[part][known], values[known], LEAST_NORM) <= tolerance, part
