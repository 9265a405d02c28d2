"""Large CPU outputs ask Linux for huge pages, since their pages are often fresh."""

import re
from pathlib import Path

import pytest
import torch

import polykern as pk


def flags_of_mapping(address):
    maps = Path("/proc/self/smaps").read_text()
    for begin, end, flags in re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags: (.*?)$", maps):
        if int(begin, 16) <= address < int(end, 16):
            return flags.split()
    raise LookupError(hex(address))


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no transparent huge pages"
)
@pytest.mark.parametrize("megabytes", [5, 40])
def test_a_large_output_is_advised_to_use_them(cpu, megabytes):
    y = pk.batch_norm(torch.randn(megabytes, 4, 2**16), None, None, training=True)
    assert "hg" in flags_of_mapping(y.data_ptr() + y.nbytes // 2)
