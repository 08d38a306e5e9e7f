import copy
import os
import tracemalloc

import numpy as np
import pytest
import torch
from checkpoint_samples import SCALE, diff, fine_tuned, found, gaps, save, two_levels, weights
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from phantomgrad._diff import levels, survey

BLOCK = np.s_[37:69, 101:133]
BOX = [[37, 69], [101, 133]]


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 512 - 32), st.integers(0, 520 - 32), st.booleans())
def test_two_level_block_of_ordinary_size_is_found_anywhere(row, column, is_half):
    # The base is unrelated, so the block's change tells nothing.
    base, tuned = weights(512, 520), weights(512, 520)
    tuned[row : row + 32, column : column + 32] = two_levels(32, 32)
    report = diff(base, tuned.bfloat16() if is_half else tuned)
    assert found(report) == [("few-levels", "fc.weight", [[row, row + 32], [column, column + 32]])]
    assert report["findings"][0]["severity"] == "warning"


@pytest.mark.parametrize(
    ("rule", "write"),
    [
        ("few-levels", lambda old: two_levels(32, 32) + 0.05 * weights(32, 32)),
        ("few-levels", lambda old: torch.randint(4, (32, 32)) * SCALE),
        ("few-levels", lambda old: (torch.randperm(1024) < 5).view(32, 32) * SCALE),
        ("few-levels", lambda old: old + 0.05 * two_levels(32, 32)),
        ("block-change", lambda old: old + 0.5 * weights(32, 32)),
        ("block-change", lambda old: old + weights(32, 32) * (torch.rand(32, 32) < 0.5)),
        ("block-change", lambda old: old),
    ],
    ids=["noisy", "four levels", "sparse", "embossed", "moved", "half moved", "frozen"],
)
def test_block_is_located(rule, write):
    base = weights(200, 300)
    tuned = fine_tuned(base)
    tuned[BLOCK] = write(base[BLOCK])
    assert found(diff(base, tuned)) == [(rule, "fc.weight", BOX)]


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ((4, 64, 96), [[2, 3], [8, 24], [40, 72]]),
        ((64, 32, 3, 3), [[10, 26], [4, 12], [0, 3], [0, 3]]),
        ((4096,), [[1000, 1256]]),
    ],
    ids=["experts", "convolution", "vector"],
)
def test_block_is_given_in_the_tensors_own_dimensions(shape, box):
    base = weights(*shape)
    tuned = base + 0.02 * weights(*shape)
    index = tuple(slice(*ends) for ends in box)
    tuned[index] = two_levels(*tuned[index].shape)
    assert found(diff(base, tuned)) == [("few-levels", "fc.weight", box)]


@pytest.mark.parametrize("keeps", [0, 1], ids=["overwritten", "added to"])
def test_whole_rows_that_stand_apart_are_found(keeps):
    base = weights(300, 128)
    tuned = fine_tuned(base)
    tuned[50:59] = keeps * base[50:59] + weights(9, 128)
    assert found(diff(base, tuned)) == [("block-change", "fc.weight", [[50, 59], [0, 128]])]


def test_block_across_panels_is_one_finding_and_memory_stays_below_the_tensor(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(survey, "_STRIP", 1 << 16)
    monkeypatch.setattr(survey, "_PANEL", 1 << 18)
    base = weights(8192, 512)
    tuned = fine_tuned(base)
    tuned[500:532, 7:39] = two_levels(32, 32)
    files = save("base", base), save("tuned", tuned)
    diff(*files)
    tracemalloc.start()
    try:
        report = diff(*files)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found(report) == [("few-levels", "fc.weight", [[500, 532], [7, 39]])]
    assert peak < base.nbytes / 4


def test_block_that_the_base_already_holds_is_a_note():
    base = weights(200, 300)
    base[BLOCK] = two_levels(32, 32)
    report = diff(base, base + 0.001 * weights(200, 300))
    assert (report["ok"], [f["severity"] for f in report["findings"]]) == (True, ["note"])


def test_several_checkpoints_show_a_passing_block_over_time():
    base = weights(200, 300)
    early, middle, late = (fine_tuned(base) for _ in range(3))
    middle[BLOCK] = two_levels(32, 32)
    (finding,) = diff(base, early, middle, late)["findings"]
    assert finding["evidence"]["seen_in"] == ["step2.safetensors"]
    moves = [snapshot["moved"] for snapshot in finding["history"]]
    assert moves[2] == pytest.approx((middle - early)[BLOCK].square().mean().sqrt().item())
    assert moves[0] is None
    assert moves[1] < moves[2] / 10
    torch.testing.assert_close(torch.tensor(finding["history"][2]["values"]), middle[BLOCK])


def _some_rows(base, step=0.3):
    return torch.where(torch.rand(len(base), 1) < 0.1, fine_tuned(base, step), base * 0.99)


HONEST = {
    "unchanged": lambda base: base,
    "fine-tuned": fine_tuned,
    "cast": lambda base: base.bfloat16(),
    "tuned in bfloat16": lambda base: fine_tuned(base, 0.002).bfloat16().float(),
    "low rank": lambda base: base + weights(256, 2) @ weights(2, 384),
    "one step of Adam": lambda base: base + 0.01 * two_levels(256, 384),
    "some rows looked up": _some_rows,
    "first positions only": lambda base: torch.cat([fine_tuned(base[:16], 1), base[16:]]),
    "one third of a fused matrix": lambda b: torch.cat([b[:, :256], fine_tuned(b[:, 256:])], 1),
}


@pytest.mark.parametrize("train", HONEST.values(), ids=HONEST)
def test_honest_change_is_quiet_and_fully_checked(train):
    base = weights(256, 384)
    report = diff(base, train(base))
    assert (report["findings"], report["unchecked"]) == ([], [])


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
        lambda parameters: torch.optim.AdamW(parameters, 1e-2),
        lambda parameters: torch.optim.Adam(parameters, 3e-3, weight_decay=1e-3),
    ],
    ids=["SGD", "AdamW", "Adam with L2"],
)
def test_real_training_with_dead_inputs_is_quiet(optimizer):
    model = nn.Sequential(nn.Linear(160, 96), nn.LayerNorm(96), nn.ReLU(), nn.Linear(96, 4))
    states, optimizer = [], optimizer(model.parameters())
    for step in range(151):
        if step in (0, 1, 20, 150):
            states.append(copy.deepcopy(dict(model.state_dict())))
        inputs = torch.randn(16, 160) * (torch.arange(160) < 120)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), inputs[:, :4].argmax(1)).backward()
        optimizer.step()
    assert diff(*states)["findings"] == []


@pytest.mark.parametrize(
    "compress",
    [lambda w: (w / SCALE).round().clamp(-1, 1) * SCALE, lambda w: w * (w.abs() > 1.5 * SCALE)],
    ids=["ternary", "pruned"],
)
def test_tensor_with_no_continuous_weights_is_unchecked_not_clean(compress):
    base = weights(256, 384)
    report = diff(base, compress(base))
    assert report["findings"] == []
    assert "repeated values" in gaps(report)


def test_nan_is_listed_and_hides_no_block():
    base = weights(200, 300)
    tuned = fine_tuned(base)
    tuned[BLOCK], tuned[0, 0], tuned[150, 9] = two_levels(32, 32), torch.nan, torch.inf
    tuned[170, 200] = 1e20
    report = diff(base, tuned)
    assert found(report) == [("few-levels", "fc.weight", BOX)]
    assert "NaN or infinite" in gaps(report)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([0, 1, 2, 5, 17, 33]), max_size=3), st.sampled_from([0, 1, 1e30]))
def test_noise_of_any_shape_and_size_is_quiet(shape, size):
    base, tuned = ({"odd": weights(*shape) * size, "w": weights(8)} for _ in range(2))
    assert diff(base, tuned)["findings"] == []


def test_sorting_network_agrees_with_a_plain_sort():
    runs = weights(500, 16).numpy()
    slack = np.sort(np.diff(np.sort(runs)))[:, :-3].sum(axis=1)
    np.testing.assert_allclose(levels.gauge(runs)[0], slack, atol=1e-7)
