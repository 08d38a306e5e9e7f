"""Which Python numbers may stand for a value that left torch."""

import pytest
import torch

import phantomgrad as pg


@pytest.mark.parametrize("setting", [0.1, 1 / 3, 2 / 7, 3e-4, 0.999, 1000.0, 1024.0, 1e-8, 0.375])
def test_a_setting_that_equals_a_logged_value_is_not_taken_for_it(setting):
    model, log = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64), []
    torch.nn.init.constant_(model.weight, setting)

    def loss():
        log.append(model.weight.sum().item())
        return model.weight.square().sum() * setting

    assert pg.audit(loss, model).ok


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_number_that_was_computed_from_a_value_is_followed_in_any_dtype(dtype):
    model = torch.nn.Linear(1, 1, bias=False, dtype=dtype)
    torch.nn.init.constant_(model.weight, 2**0.5)
    report = pg.audit(lambda: model.weight.sum() * (2 * model.weight.sum().item()), model)
    assert [finding.rule for finding in report.findings] == ["stop-gradient"]
