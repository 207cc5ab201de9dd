import json

import pytest
import torch

from chargpt import SetModel, TokenTransformer, defect

VALID = torch.tensor([[True, True, False, False], [True, False, True, True]])


def test_padding_is_zeroed_and_never_yields_nan():
    model, x = TokenTransformer(3, 8, 2, 2, layers=2), torch.randn(2, 4, 3)
    x[~VALID] = torch.nan
    relation = torch.zeros(4, 4, dtype=torch.bool)
    outputs = model(
        x, VALID, torch.zeros(2, 4, 8).masked_fill(~VALID[..., None], torch.inf), relation
    )
    outputs.square().sum().backward()
    assert (outputs[~VALID] == 0).all()
    assert defect(outputs[0, :2], model(x[:1, :2])[0]) < 1e-5
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_true_in_the_relation_mask_forbids_attending():
    model, x = TokenTransformer(3, 8, 2, 2), torch.randn(1, 4, 3)
    alone = model(x.transpose(0, 1)).transpose(0, 1)
    assert defect(model(x, relation_mask=~torch.eye(4, dtype=torch.bool)), alone) < 1e-5
    assert defect(model(x), alone) > 1e-3


def test_impossible_masks_are_refused():
    model, x = TokenTransformer(3, 8, 2, 2), torch.randn(2, 4, 3)
    with pytest.raises(ValueError, match="example 1 .*valid"):
        model(x, VALID & torch.tensor([[True], [False]]))
    relation = torch.zeros(4, 4, dtype=torch.bool)
    relation[1, :2] = True
    with pytest.raises(ValueError, match="query 1 .*example 0"):
        model(x, VALID, relation_mask=relation)
    with pytest.raises(ValueError, match="bool"):
        model(x, VALID.float())


@pytest.mark.parametrize(
    ("pooling", "reduce"), [("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax)]
)
def test_pooling_is_over_valid_points(pooling, reduce):
    model, x = SetModel(3, 8, 5, 2, pooling=pooling), torch.randn(2, 4, 3)
    assert (
        defect(model(x, VALID)[0], reduce(TokenTransformer.forward(model, x[:1, :2])[0], 0)) < 1e-5
    )


@pytest.mark.slow
def test_the_preset_reaches_one_percent_of_doing_nothing(cli):
    assert cli("train", "--config=pointwise", "--dtype=float32").status == 0
    score = cli("eval", "--json").json
    assert score["loss"] < 0.01 * score["baseline_loss"]
    assert cli("check", "--checkpoint=checkpoints/pointwise").status == 0
    assert cli("report").status == 0
    cli("sample").refused("text")


def test_check_passes_with_identities_that_hold_and_controls_that_break(cli):
    checks = cli("check", "--json").json["checks"]
    assert sum(check["defect"] < 1e-5 for check in checks if not check["control"]) == 13
    assert sum(check["defect"] > 1e-3 for check in checks if check["control"]) == 6


def test_check_fails_on_models_that_ignore_their_masks(cli, monkeypatch):
    monkeypatch.setattr("chargpt.model.attention_mask", lambda *_: None)  # as an edit might
    result = cli("check", "--json")
    failed = [check for check in json.loads(result.out)["checks"] if not check["passed"]]
    assert result.status == 1 and sum("future" in check["name"] for check in failed) == 2
    assert any(check["control"] and "relation" in check["name"] for check in failed)
