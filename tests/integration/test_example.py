from pathlib import Path

import pytest
import torch

import polykern as pk

TEXT = "naïve café\nsecond line\n"


@pytest.fixture(autouse=True)
def examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


def test_generating_from_the_state_equals_one_pass():
    from common.frameworks import Framework
    from rwkv.model import Model

    model = Model(Framework("torch"), pk.wkv, symbols=11, width=16, layers=2, seed=0)
    tokens, states, steps = torch.randint(11, (2, 30)), None, []
    for part in tokens.split([10] + [1] * 20, dim=1):
        logits, states = model.forward(part, states)
        steps.append(logits)
    torch.testing.assert_close(torch.cat(steps, 1), model.forward(tokens)[0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_files_as_editors_save_them(tmp_path, encoding, newline):
    from common.text import read_text

    (tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "text", None) == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_unmarked_encoding_must_be_named(tmp_path, encoding):
    from common.text import read_text

    (tmp_path / "text").write_bytes(TEXT.encode(encoding))
    with pytest.raises(ValueError, match="--encoding"):
        read_text(tmp_path / "text", None)
    assert read_text(tmp_path / "text", encoding) == TEXT
