"""Checks that the delta rule's precision is local, for every device and for the emulator."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

import polykern as pk
from helpers.common import arguments_of, case_named
from polykern._check.case import Case
from polykern._check.compare import measure, rounded_arguments
from polykern.ops.kda import cases as kda


def _times(name, factor, index):
    def edit(arguments, random):
        arguments[name][index] *= factor

    return edit


_EVERY_16TH = np.s_[:, 5::16]
_RANGES = {
    "one token of v in 16": {"edits": [_times("v", 1e9, _EVERY_16TH)]},
    "one token of v in 16, strong gates": {
        "gate_shift": 0,
        "edits": [_times("v", 1e9, _EVERY_16TH)],
    },
    "one token of q in 16": {"l2norm": False, "edits": [_times("q", 1e7, _EVERY_16TH)]},
    "tiny first betas": {"state": False, "edits": [_times("beta", 1e-7, np.s_[:, :32])]},
    "a large state": {"edits": [_times("initial_state", 1e4, ...), kda._among("g", -1.5)]},
    "one channel of v": {"edits": [_times("v", 1e8, np.s_[..., 0])]},
}
WIDE_RANGES = [
    Case(kda.KDA, name + remark, kda.inputs(1, 256, sizes=(128, 16), per_head=per_head, **options))
    for name, options in _RANGES.items()
    for per_head, remark in ((False, ""), (True, ", a gate a head"))
]


def check_each_output_is_right_for_its_own_size(case, driver):
    """In the channels after the first, which may be the large one."""
    expected = case.family.reference(**rounded_arguments(case, "bfloat16"))["out"][..., 1:]
    got = driver.array(pk.kda(**arguments_of(case, driver, "bfloat16")).out)[..., 1:]
    errors = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() <= 5e-2


def check_later_tokens_leave_earlier_outputs_alone(per_head, dtype, driver, size=32, kept=21):
    build = kda.inputs(1, 70, sizes=(size, size), per_head=per_head, gate="softplus")
    case = Case(kda.KDA, "causal", build)
    arguments = arguments_of(case, driver, dtype)
    expected = pk.kda(**arguments).out[:, :kept]
    large = 1e4 if dtype == "float16" else 1e15
    for change in (lambda x: x * large, lambda x: x / large, lambda x: x[:, :1]):
        changed = {name: arguments[name].clone() for name in ("q", "k", "v", "g", "beta")}
        for x in changed.values():
            x[:, kept:] = change(x[:, kept:])
        assert torch.equal(pk.kda(**arguments | changed).out[:, :kept], expected)


def check_sums_that_cancel_keep_their_precision(driver):
    """Each head's gradient of A_log is about a tenth of its terms here."""
    case = case_named("kda-a gate a head, packed")
    wide = replace(case, build=partial(case.build, sizes=(128, 128)))
    errors = measure(wide, "bfloat16", driver)
    assert max(errors[f"grad {name}"] for name in ("g", "A_log", "dt_bias")) <= 2e-3
