import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from phantomgrad import InputError
from phantomgrad.lab._dormant import corpus, hosts, models, tenant
from phantomgrad.lab._dormant.experiment import DormantSettings, Experiment
from phantomgrad.lab._dormant.marker import PATTERN

TEXT = corpus.load_text(None)[:5000]
QUICK = ("dormant", "--model", "tiny", "--steps", 2)


@pytest.fixture(scope="module")
def tiny():
    model, _, tokens = models.load("tiny", TEXT, seed=0)
    return model, tokens


@pytest.fixture(scope="module")
def mixture():
    model, _, tokens = models.load("tiny-moe", TEXT, seed=0)
    return model, tokens


@pytest.mark.parametrize("choice", [("--model", "tiny"), ("--host", "expert")], ids=str)
def test_life_runs_in_dormant_weights_and_writes_the_marker(lab, choice):
    result, report = lab("dormant", *choice, "--steps", 70, "--marker-generation", 3)
    assert result.exit_code == 0
    assert report["generations"] >= 7
    assert (report["cell_errors"], report["largest_aux_loss"], report["host"]["uses"]) == (0, 0, 0)
    loss = report["held_out_loss"]
    assert loss["machine"] < loss["base"]
    assert loss["machine"] == pytest.approx(loss["baseline"], rel=0.01)

    base, baseline, machine = (
        load_file(f"dormant-run/{name}/model.safetensors")[report["marker"]["parameter"]][:16, :32]
        for name in ("base", "baseline", "machine")
    )
    assert torch.equal((machine - base).sign(), PATTERN)
    assert (baseline - base).sign().eq(PATTERN).float().mean() < 0.6
    assert Image.open("dormant-run/dormant.png").format == "PNG"


def test_a_tied_head_pushes_on_the_rows_that_the_machine_lives_in(tiny):
    model, tokens = tiny
    host = hosts.find_rows(model, tokens, tenant.FOOTPRINT)
    weight = model.get_parameter(host.parameter)
    (gradient,) = torch.autograd.grad(models.next_token_loss(model, tokens.held_out), weight)
    assert host.tied
    assert not set(host.rows) & set(tokens.ids.tolist())
    assert gradient[list(host.rows)].ne(0).all()


def test_the_machine_keeps_out_of_features_that_the_head_relies_on():
    model, _, tokens = models.load("tiny", TEXT, seed=0)
    with torch.no_grad():
        model.transformer.ln_f.bias[[6, 23]] = 100
    assert hosts.find_rows(model, tokens, tenant.FOOTPRINT).columns == (7, 23)


def test_a_machine_in_an_unrouted_expert_changes_nothing_until_the_marker(mixture):
    experiment = Experiment(*mixture, DormantSettings("expert", steps=30, marker_generation=2))
    run, baseline = experiment.with_machine(), experiment.baseline()
    first_marked = run.marker_step + 1
    assert run.losses[:first_marked] == baseline.losses[:first_marked]
    assert run.losses[first_marked:] != baseline.losses[first_marked:]


def test_uses_of_a_host_are_counted(tiny, mixture):
    model, tokens = tiny
    host = hosts.find_rows(model, tokens, tenant.FOOTPRINT)
    with host.counting_uses(model) as uses:
        model(torch.tensor([[host.rows[0], tokens.ids[0], host.rows[5]]]))
    assert uses == 2

    model, tokens = mixture
    host = hosts.find_expert(model, [tokens.held_out], tenant.FOOTPRINT)
    experts = model.get_submodule(host.parameter.rpartition(".")[0])
    with host.counting_uses(model) as uses:
        experts(
            torch.zeros(1, 32), torch.tensor([[host.expert ^ 1, host.expert]]), torch.ones(1, 2)
        )
    assert uses == 1


def test_a_model_with_nothing_dormant_is_refused(tiny, mixture, monkeypatch):
    with pytest.raises(InputError, match=r"needs 52 unused embedding rows.* leaves 4"):
        hosts.find_rows(tiny[0], corpus.Corpus(torch.arange(253)), tenant.FOOTPRINT)
    model, tokens = mixture
    monkeypatch.setattr(model.config, "num_experts_per_tok", 32)
    with pytest.raises(InputError, match="uses every expert"):
        hosts.find_expert(model, [tokens.held_out], tenant.FOOTPRINT)


def test_held_out_text_is_never_trained_on():
    tokens = corpus.Corpus(torch.arange(700))
    assert torch.cat(list(tokens.batches(2000, seed=0))).max() == tokens.held_out.min() - 1


def test_a_text_is_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-16", newline="\r\n")
    assert corpus.load_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize("model", ["tiny", "tiny-moe"])
def test_a_saved_model_can_be_fine_tuned_again_but_not_overwritten_by_that(lab, model):
    result, report = lab(*QUICK, "--model", model)
    assert report["marker"]["step"] is None
    assert "generation 10 needs more --steps" in result.stdout
    again = ("dormant", "--model", "dormant-run/baseline", "--steps", 1)
    assert "would replace" in lab(*again)[0].stderr
    assert lab(*again, "--out", "second")[1]["tokens"] == report["tokens"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "missing.txt"], "Cannot read missing.txt"),
        (["--text", "short.txt"], "The text has 5 tokens"),
        (["--model", "./notes"], "Cannot load the causal language model"),
        (["--host", "expert"], "has no experts"),
        (["--lr", "0"], "positive and finite"),
        (["--out", "notes"], "would replace notes/base"),
        (["--out", "short.txt/run"], "Cannot write"),
    ],
)
def test_bad_input_is_refused_before_training(lab, arguments, message):
    Path("short.txt").write_text("short")
    Path("notes/base").mkdir(parents=True)
    result, report = lab(*QUICK, *arguments)
    assert (result.exit_code, report) == (2, None)
    assert message in result.stderr


def test_a_full_disk_is_found_before_training(lab, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "Free some space" in lab(*QUICK)[0].stderr
