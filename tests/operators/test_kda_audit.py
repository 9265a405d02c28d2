import re

import numpy as np
import pytest
import torch

import polykern as pk
from helpers.common import arguments_of, run_python
from polykern._check.drivers import TorchDriver
from polykern.compat.fla import chunk_kda


def rows_of(text):
    """By chunk size and dtype, the remaining cells."""
    rows = [re.split(r"\s{2,}", line) for line in str(text).splitlines() if line[0].isdigit()]
    return {(int(size), dtype): cells for size, dtype, *cells in rows}


def test_sums_leave_out_the_first_step_of_each_chunk(device):
    g = torch.zeros(2, 40, 2, 3, device=device, dtype=torch.bfloat16)
    g[1, [0, 16], 1, 2] = -64
    g[1, 17:20, 1, 2] = -2
    report = pk.kda_gate_report(g, (16, 32))
    assert (report.mean_abs, report.max_abs) == (pytest.approx(134 / 480), 64)
    assert report.max_chunk_sum == {16: 6, 32: 70}


def test_the_table_gives_limits_bounds_and_headroom():
    rows = rows_of(pk.kda_gate_report(np.full((1, 200, 2), -2.0), lower_bound=-5))
    assert rows[16, "float32/bfloat16"] == ["5.91", "no", "30", "58.7"]
    assert rows[32, "float32/bfloat16"] == ["2.86", "yes", "62", "26.7"]
    assert rows[64, "float32/bfloat16"] == ["1.41", "yes", "126", "OVERFLOW"]
    assert rows[16, "float16"] == ["0.739", "yes", "30", "OVERFLOW"]


def test_chunks_restart_with_each_sequence_and_padding_is_left_out():
    g = np.full((30, 1, 2), -1.0)
    g[25:] = np.nan
    packed = pk.kda_gate_report(g, [16], cu_seqlens=np.array([0, 0, 12, 25]))
    padded = pk.kda_gate_report(g[None], [16], valid=np.array([[12, 25]]))
    assert packed == padded == pk.GateReport(1, 1, {16: 12})


def test_no_steps_and_infinite_gates():
    assert pk.kda_gate_report(np.zeros((2, 0, 3)), [16]) == pk.GateReport(0, 0, {16: 0})
    g = np.array([[[-np.inf], [-1.0]]])
    assert pk.kda_gate_report(g, [2]) == pk.GateReport(np.inf, np.inf, {2: 1})


def test_recording_gives_a_report_for_each_layer(device):
    raw = arguments_of("kda-softplus", TorchDriver(device), needs_grad=True)
    g = -raw["A_log"].exp() * torch.nn.functional.softplus(raw["g"] + raw["dt_bias"].view(4, -1))
    with pk.record_kda_gates() as reports:
        pk.kda(**raw)
        chunk_kda(raw["q"], raw["k"], raw["v"], g, raw["beta"].sigmoid())
        pk.kda(**arguments_of("kda-packed", TorchDriver(device)))
    pk.kda(**raw)
    fused, activated, packed = reports
    assert fused.mean_abs == pytest.approx(-g.mean().item(), rel=1e-5)
    assert fused.max_chunk_sum == pytest.approx(activated.max_chunk_sum, rel=1e-5)
    assert packed.lower_bound == -5 and 0 < packed.mean_abs < packed.max_abs < 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"g": np.zeros((4, 4))}, "g must have shape"),
        ({"chunk_sizes": [1]}, "chunk_sizes must be ints of 2 or more"),
        ({"gate": "sigmoid"}, "lower_bound must be given"),
        ({"lower_bound": 5}, "lower_bound must be at most 0"),
        ({"gate": "softplus", "A_log": np.zeros(3)}, "A_log must have 2 elements, got 3"),
        ({"cu_seqlens": np.array([0, 9])}, "cu_seqlens must hold 0 <= first <= end <= 4"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=f"kda_gate_report: {message}"):
        pk.kda_gate_report(**{"g": np.zeros((1, 4, 2))} | options)


def audit(*arguments):
    return run_python("-m", "polykern", "audit", *arguments, check=False)


def test_the_command_prints_the_same_report(tmp_path, cpu):
    g = -np.random.default_rng(0).exponential(size=(2, 70, 2, 4)).astype(">f4")
    np.save(tmp_path / "gates.npy", np.asfortranarray(g))
    printed = audit(tmp_path / "gates.npy", "--lower-bound", "-5").stdout
    assert printed.strip() == str(pk.kda_gate_report(g, lower_bound=-5))
    assert rows_of(audit("--lower-bound", "-5").stdout)[32, "float32/bfloat16"] == ["2.86", "yes"]


def test_the_command_explains_bad_files(tmp_path, cpu):
    (tmp_path / "text.npy").write_text("-1, -2")
    np.save(tmp_path / "raw.npy", np.ones((1, 4, 2)))
    np.save(tmp_path / "objects.npy", np.array([None]))
    for name, message in (
        ("missing", "No such file"),
        ("text", "saved by numpy.save"),
        ("objects", "saved by numpy.save"),
        ("raw", "add --gate softplus"),
    ):
        run = audit(tmp_path / f"{name}.npy")
        assert run.returncode == 2 and message in run.stderr and "Traceback" not in run.stderr


def test_the_command_reports_every_array_of_a_file(tmp_path, cpu):
    with open(tmp_path / "layers.npy", "wb") as file:
        for gate in (-0.02, -18):
            np.save(file, np.full((1, 70, 2, 4), gate, "f"))
    first, second = audit(tmp_path / "layers.npy").stdout.split("Array 2 of 2")
    assert "OVERFLOW" not in first and "OVERFLOW" in second
    (tmp_path / "cut.npy").write_bytes((tmp_path / "layers.npy").read_bytes()[:-9])
    run = audit(tmp_path / "cut.npy")
    assert run.returncode == 2 and "saved by numpy.save" in run.stderr and not run.stdout
