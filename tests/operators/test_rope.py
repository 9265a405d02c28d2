import numpy as np
import pytest
import torch

import polykern as pk
from families import kernels_for
from helpers.common import arguments_of
from polykern.ops.rope import cases as rope_cases
from polykern.ops.rope import reference


@pytest.mark.parametrize(
    "case", [x for x in rope_cases.CASES if x.family is rope_cases.ROPE], ids=str
)
def test_in_place_gives_the_same_bits(case, driver):
    for kernel in kernels_for(case, driver.device):
        arguments = arguments_of(case, driver, "bfloat16")
        with pk.use_kernel(kernel):
            expected = case.family.run(**arguments)
            results = case.family.run(**arguments, inplace=True)
        for name, result in results.items():
            assert result is arguments[name]
            assert torch.equal(result, expected[name])


def test_in_place_on_slices_of_a_packed_projection(device):
    qkv = torch.randn(2, 9, 4 + 2 + 2, 32, device=device)
    q, k, v = qkv.split([4, 2, 2], dim=2)
    expected = torch.cat([*pk.rope(q, k), v], dim=2)
    pk.rope(q, k, inplace=True)
    assert torch.equal(qkv, expected)


@pytest.mark.parametrize("position", [2**20, 2**20 + 1, 2**24 + 1, 2**27 + 3])
def test_generated_angles_are_right_to_float32_rounding(device, position):
    x = np.zeros((1, 1, 1, 128))
    x[..., :64] = 1
    positions = np.array([position])
    got = pk.rope(
        torch.tensor(x, device=device).float(), positions=torch.tensor(positions, device=device)
    )
    assert np.abs(got.cpu().numpy() - reference.rope(x, positions=positions)).max() < 2.5e-7


@pytest.mark.parametrize("table_dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_half_tables_equal_their_float32_copies(driver, dtype, table_dtype):
    arguments = arguments_of("rope-positions, halves", driver, dtype)
    q, positions = arguments["q"], arguments["positions"]
    cos, sin = (arguments[name].to(table_dtype) for name in ("cos", "sin"))
    wide = pk.rope(q, cos=cos.float(), sin=sin.float(), positions=positions)
    assert torch.equal(pk.rope(q, cos=cos, sin=sin, positions=positions), wide)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_survives_and_rounds_as_in_torch(device, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    x = torch.stack([x, torch.zeros_like(x)], 1).view(1, 1, -1, 2).repeat(1, 1, 1, 2)
    for scale in (1.0, 1.337, 0.0123):
        cos = torch.full((1, 4), scale, device=device)
        for kernel in kernels_for(rope_cases.CASES[0], device):
            with pk.use_kernel(kernel):
                got = pk.rope(x, cos=cos, sin=cos * 0, interleaved=True)[..., 0]
            expected = (x[..., 0].float() * cos[0, 0]).to(dtype)
            torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_more_rows_than_a_grid_axis_holds(device):
    x = torch.randn(70_000, 2, 1, 8, device=device)
    assert torch.equal(pk.rope(x)[-3:], pk.rope(x[-3:]))
