import pytest
import torch

import polykern as pk


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("options", [{}, {"groups": 4, "top_groups": 2}], ids=["plain", "groups"])
def test_degenerate_rows_get_distinct_experts_and_reach_no_other(scoring, options, device):
    logits = torch.randn(9, 40, device=device)
    expected = pk.moe_route(logits, 5, scoring=scoring, normalize=True, **options)
    logits[0], logits[1], logits[2], logits[3] = torch.nan, -torch.inf, 0.5, torch.inf
    logits[4, ::2] = torch.nan
    weights, experts = pk.moe_route(logits, 5, scoring=scoring, normalize=True, **options)
    assert experts[:4].tolist() == [[0, 1, 2, 3, 4]] * 4
    assert len(set(experts[4].tolist()) & set(range(40))) == 5
    assert (options and scoring == "softmax") or (experts[4] % 2).all()
    assert weights[0].isnan().all() and torch.allclose(weights[2], torch.tensor(0.2).to(device))
    assert torch.equal(weights[5:], expected.weights[5:])
    assert torch.equal(experts[5:], expected.experts[5:])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": 13}, "k must be between 1 and 12, got 13"),
        ({"k": 7, "groups": 4, "top_groups": 2}, "k must be between 1 and 6, got 7"),
        ({"groups": 5}, "groups must divide the 12 experts, got 5"),
        ({"groups": 0}, "groups must be between 1 and"),
        ({"groups": 3, "top_groups": 4}, "top_groups must be between 1 and 3, got 4"),
        ({"group_k": 3}, "group_k must be between 1 and 2, got 3"),
        ({"scoring": "tanh"}, "scoring must be one of"),
        ({"scale": torch.inf}, "scale must be finite"),
        ({"bias": torch.ones(11)}, "bias must have shape"),
        ({"logits": torch.ones(2, 1025)}, "logits must have between 1 and 1024 experts"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(ValueError, match=f"^moe_route: {message}"):
        pk.moe_route(**{"logits": torch.ones(2, 12), "k": 2} | changes)
