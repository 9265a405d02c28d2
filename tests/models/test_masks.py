"""A pattern must stand for exactly its mask."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.spoiling import seeded
from polykern.models._hugging_face.attention import attend
from polykern.models._hugging_face.masks import pattern_of
from polykern.models._hugging_face.meaning import Meaning

SDPA = Meaning(
    is_sdpa=True, has_softcap=False, has_sinks=False, has_bias=False, unknown_keywords=()
)


@st.composite
def masks(draw):
    """Bands, padding and packing in any mix, sometimes with one element flipped."""
    queries = draw(st.integers(1, 9))
    keys = draw(st.sampled_from([queries, queries, 1, 5, 13]))
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    left, right = (draw(st.sampled_from([sign * 99, 0, sign * 2, 3, -1])) for sign in (-1, 1))
    mask = ((j >= i + left) & (j <= i + right)).repeat(2, 1, 1, 1)
    for row in mask:
        kind, first, end = (draw(st.integers(0, most)) for most in (2, keys, keys))
        if kind == 1:
            row &= (j >= first) & (j < end)
        if kind == 2:
            row &= (j >= first) == (i >= first)
    if draw(st.integers(0, 4)) == 0:
        mask.view(-1)[draw(st.integers(0, mask.numel() - 1))].logical_not_()
    mask = mask[: draw(st.sampled_from([2, 2, 1])), :, : draw(st.sampled_from([99, 99, 99, 1]))]
    hidden = draw(st.sampled_from([None, -torch.inf, torch.finfo().min, -2.0]))
    return queries, mask if hidden is None else torch.where(mask, 0, hidden)


@seeded(1500)
@given(masks())
def test_any_mask_gives_what_sdpa_does(drawn):
    queries, mask = drawn
    q, (k, v) = torch.randn(2, 2, queries, 4), torch.randn(2, 2, 1, mask.shape[3], 4)
    expected = scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(attend(SDPA, None, q, k, v, mask, {}), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_in_place_is_seen(mode, device):
    first, second, third = object(), object(), object()
    with mode():
        mask = torch.ones(1, 1, 20, 20, dtype=torch.bool, device=device).tril()
        pattern = pattern_of(mask, 1, 20, 20, first)
        assert pattern.options == {"causal": True, "window": None}
        assert pattern_of(mask, 1, 20, 20, second) is pattern
        mask[..., :8, :8] = True
        assert pattern_of(mask, 1, 20, 20, third) is None
        mask.data.fill_(True)  # Which nothing counts.
        assert pattern_of(mask, 1, 20, 20, third).options == {}


def test_a_window_on_both_sides_has_a_pattern():
    mask = torch.ones(1, 1, 20, 20, dtype=torch.bool).tril(3).triu(-2)
    assert pattern_of(mask, 1, 20, 20, None).options == {"window": (2, 3)}


def test_a_large_mask_is_read_in_blocks(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and not function.is_view:
                self.size = max(self.size, result.numel())
            return result

    monkeypatch.setattr("polykern.models._hugging_face.masks._BLOCK", 4096)
    with torch.inference_mode():
        mask = torch.ones(2, 1, 500, 500, dtype=torch.bool).tril()
        mask[1, ..., :7] = False
        with Largest() as largest:
            pattern = pattern_of(mask, 2, 500, 500, "first")
        assert pattern.options["valid"].tolist() == [[0, 500], [7, 500]] and largest.size <= 4096
        mask[0, 0, 9, 3] = False
        assert pattern_of(mask, 2, 500, 500, "second") is None
