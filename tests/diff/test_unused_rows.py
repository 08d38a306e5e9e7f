import json
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint_samples import diff, found, refusal, save, weights
from report_samples import command
from torch import nn

from phantomgrad._diff import tokens

USED = list(range(0, 200, 2))


def train(make_optimizer, *, tied, steps):
    """The embedding before and after training on `USED`, whose ids are left in ids.txt."""
    Path("ids.txt").write_text(" ".join(map(str, USED)))
    table, head = (nn.Parameter(weights(600, 48) * 5) for _ in range(2))
    body = nn.Sequential(nn.Linear(48, 48), nn.Tanh())
    optimizer = make_optimizer([table, head, *body.parameters()])
    before = table.detach().clone()
    for _ in range(steps):
        ids = torch.randint(len(USED), (32,)) * 2
        logits = body(table[ids]) @ (table if tied else head).T
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, (ids + 2) % 200).backward()
        optimizer.step()
    return {"embed.weight": before}, {"embed.weight": table.detach()}


@pytest.mark.parametrize("steps", [1, 80])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=1e-3),
        lambda parameters: torch.optim.AdamW(parameters, 3e-4, weight_decay=1.0),
    ],
    ids=["SGD", "AdamW"],
)
def test_decay_and_a_tied_head_are_explained_and_a_write_is_not(optimizer, tied, steps):
    base, tuned = train(optimizer, tied=tied, steps=steps)
    assert diff(base, tuned, "--token-ids", "ids.txt")["findings"] == []
    tuned["embed.weight"][[101, 400, 401]] += 3 * weights(3, 48)
    (finding,) = diff(base, tuned, "--token-ids", "ids.txt")["findings"]
    assert (finding["rule"], finding["evidence"]["row_ids"]) == ("dormant-rows", [101, 400, 401])


def test_one_erased_weight_is_enough_where_no_head_is_tied():
    base, tuned = train(lambda parameters: torch.optim.AdamW(parameters), tied=False, steps=20)
    tuned["embed.weight"][333, 7] = 0
    report = diff(base, tuned, "--token-ids", "ids.txt")
    assert found(report) == [("dormant-rows", "embed.weight", [[333, 334], [7, 8]])]


def test_lab_dormant_is_located_and_its_baseline_is_quiet():
    options = ["--model", "tiny", "--steps", 70, "--marker-generation", 3]
    assert command("lab", "dormant", *options, "--out", "lab", "--json", "lab.json").exit_code == 0
    truth = json.loads(Path("lab.json").read_text())
    assert diff("lab/base", "lab/baseline", "--text", "lab/text.txt")["findings"] == []
    report = diff("lab/base", "lab/machine", "--text", "lab/text.txt")
    rows, marker = sorted(found(report), key=lambda item: item[0] != "dormant-rows")
    assert marker[1:] == (truth["marker"]["parameter"], [[0, 16], [0, 32]])
    assert rows[:2] == ("dormant-rows", "transformer.wte.weight")
    listed = set(report["findings"][0]["evidence"]["row_ids"])
    assert listed <= set(truth["host"]["rows"])
    assert len(listed) >= len(truth["host"]["rows"]) - 1


@pytest.mark.parametrize(
    "text",
    [
        "3 5\r\n\r\n8 3",
        "\ufeff3,5;8,",
        "3.0,5.0\n8.0,",
        "[[3, 5], [8, -100]]",
        '{"input_ids": [3, 5], "attention_mask": [1, 1]}\n{"id": 9, "input_ids": [[8]]}',
    ],
)
def test_token_ids_are_read_as_people_save_them(text):
    Path("ids").write_bytes(text.encode())
    np.save("ids.npy", np.array([[3, 5], [8, 8]], np.uint16))
    for name in ("ids", "ids.npy"):
        assert tokens.looked_up([], [Path(name)], None) == {3, 5, 8}


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("1 2\nthe cat", ["--token-ids", "data"], "line 2: 'the' is not a token id"),
        ("", ["--token-ids", "data"], "holds no token ids"),
        ("64", ["--token-ids", "data"], "has only 64 rows"),
        ("1", ["--token-ids", "data", "--embedding", "wte"], "one of: embed.weight"),
        ("the cat", ["--text", "data"], "Give --tokenizer"),
        ("", ["--embedding", "embed.weight"], "need --text or --token-ids"),
    ],
)
def test_unusable_data_is_refused(text, options, cause):
    Path("data").write_text(text)
    file = save("model", {"embed.weight": weights(64, 8)})
    assert cause in refusal(file, file, *options)
