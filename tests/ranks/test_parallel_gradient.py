"""Correct parallel programs are proved, a phantom in each is found, and each fault has its line."""

import pytest
import torch
from ranks import engines, layers, programs
from ranks.jobs import alarms, assert_proved

HONEST = {
    "tensor": ("two", programs.tensor_parallel, {}),
    "tensor in bfloat16": ("two", programs.tensor_parallel, {"dtype": torch.bfloat16}),
    "tensor and data": ("four", programs.tensor_parallel, {}),
    "sequence": ("two", programs.sequence_parallel, {}),
    "expert": ("two", programs.expert_parallel, {}),
    "pipeline": ("two", programs.pipeline, {}),
    "expert, others in backward": ("two", programs.expert_parallel, {"in_backward": True}),
    "pipeline by a product": ("two", programs.pipeline, {"by_product": True}),
    "pipeline in autograd": ("two", programs.pipeline_in_autograd, {}),
    "two optimizers": ("two", layers.two_optimizers, {}),
    "contrastive": ("two", programs.contrastive, {}),
    "batch statistic": ("two", programs.batch_statistic, {}),
    "token mean": ("two", programs.token_mean, {}),
    "token mean in the loss": ("two", programs.token_mean, {"divides": "loss"}),
    "logged sum": ("two", programs.data_parallel, {}),
    "vocabulary": ("two", layers.vocabulary, {}),
    "heads": ("two", layers.heads, {}),
    "fused": ("two", layers.fused, {}),
    "ring": ("four", layers.ring, {}),
    "exchanged heads": ("two", layers.exchanged_heads, {}),
    "penalty": ("two", layers.penalty, {}),
    "masters": ("two", layers.masters, {}),
    "weighted": ("two", layers.weighted, {}),
    "averaged": ("two", layers.averaged, {}),
    "averaged by hand": ("two", layers.averaged, {"under_ddp": False}),
    "ddp": ("two", engines.ddp, {}),
    "fsdp1": ("two", engines.fsdp1, {}),
    "fsdp1 with views": ("two", engines.fsdp1, {"use_orig_params": True, "dtype": torch.bfloat16}),
    "fsdp1 unsharded": ("two", engines.fsdp1, {"strategy": "NO_SHARD", "dtype": torch.bfloat16}),
    "fsdp2 partly frozen": ("two", engines.fsdp2, {"frozen": True, "reentrant": True}),
    "fsdp2 in bfloat16": ("two", engines.fsdp2, {"dtype": torch.bfloat16, "reentrant": False}),
    "fsdp2 with replicas": ("four", engines.fsdp2, {"shape": (2, 2)}),
    "dtensor": ("two", engines.tensor_parallel, {}),
    "dtensor over fsdp2": ("four", engines.tensor_parallel, {"sharded": True}),
    "dtensor sequence": ("two", engines.sequence_and_loss_parallel, {"splits_loss": False}),
    "dtensor loss": ("two", engines.sequence_and_loss_parallel, {}),
    "dtensor unwrapped": ("two", engines.unwrapped, {}),
    "1f1b": ("four", engines.pipeline, {}),
    "1f1b over fsdp2": ("four", engines.pipeline, {"replicas": 2}),
    "gpipe": ("two", engines.pipeline, {"schedule": "GPipe"}),
    "interleaved": ("two", engines.pipeline, {"schedule": "Interleaved1F1B"}),
}

# The program, its fault, the comment on the line to blame, the cause, and a weight that suffers.
FAULTS = [
    ("tensor", "missing", "enter", "unsummed", "blocks.1.norm.weight"),
    ("tensor", "doubled", "leave", "scaled", "blocks.1.up.weight"),
    ("tensor in bfloat16", "doubled", "leave", "scaled", "blocks.1.up.weight"),
    ("tensor and data", "wrong group", "reduce", "misdirected", "blocks.1.up.weight"),
    ("sequence", "unsummed", "gather", "unsummed", "norm.weight"),
    ("expert", "undivided", "expert", "scaled", "expert.1.weight"),
    ("pipeline", "untied", "output", "unsummed", "embed.weight"),
    ("pipeline", "doubled", "continue", "scaled", "layer.1.weight"),
    ("pipeline", "own norm", "clip", "clipped apart", "layer.1.weight"),
    ("contrastive", "untracked", "gather", "misdirected", "weight"),
    ("contrastive", "detached", "gather", "misdirected", "weight"),
    ("batch statistic", "averaged", "reduce", "world size", "weight"),
    ("token mean", "averaged twice", "gradient", "logged loss", "weight"),
    ("token mean in the loss", "averaged twice", "loss", "logged loss", "weight"),
    ("tensor and data", "other group", "reduce", "unsummed", "head.weight"),
    ("vocabulary", "local softmax", "loss", "misdirected", "embed.weight"),
    ("heads", "around", "queries", "unsummed", "stem.weight"),
    ("heads", "norm", "norm", "unsummed", "norm.weight"),
    ("heads", "pairs", "pairs", "unsummed", "pairs.weight"),
    ("heads", "summed too", "sum", "scaled", "head.weight"),
    ("heads", "own norm", "clip", "clipped apart", "stem.weight"),
    ("fused", "own input", "layer", "misdirected", "up.weight"),
    ("fused", "averaged", "hook", "scaled", "head.weight"),
    ("ring", "same way", "pass", "misdirected", "pairs.weight"),
    ("ring", "untracked", "receive", "misdirected", "pairs.weight"),
    ("exchanged heads", "there", "there", "misdirected", "project.weight"),
    ("exchanged heads", "back", "back", "misdirected", "project.weight"),
    ("penalty", "missing", "enter", "unsummed", "stem.weight"),
    ("masters", "missing", "enter", "unsummed", "stem.weight"),
    ("weighted", "clipped first", "clip", "clipped early", "weight"),
    ("averaged", "loss divided", "backward", "logged loss", "weight"),
    ("averaged by hand", "gradient divided", "divide", "logged loss", "weight"),
    ("fsdp1", "own norm", "clip", "clipped apart", "1._flat_param"),
    ("fsdp1 with views", "own norm", "clip", "clipped apart", "1._flat_param"),
    ("fsdp2 with replicas", "own norm", "clip", "clipped apart", "1.up.weight"),
    ("dtensor unwrapped", "placements", "unwrap", "unsummed", "head"),
    ("1f1b", "own norm", "clip", "clipped apart", "0.0.weight"),
]


def runnable(name):
    if HONEST[name][1] is engines.pipeline and torch.__version__ < "2.10":
        pytest.skip("torch 2.9's pipelining sends an int64 to a float32, on which gloo aborts")
    return HONEST[name]


@pytest.mark.parametrize("name", HONEST)
def test_a_correct_program_is_proved_and_a_phantom_in_it_is_found(request, name):
    size, program, options = runnable(name)
    job = request.getfixturevalue(size)
    assert_proved(job.watch(program, **options))
    assert alarms(job.report(program, "phantom", **options)) == [("rounding", "phantom")]


@pytest.mark.parametrize(("name", "fault", "line", "cause", "weight"), FAULTS)
def test_a_fault_is_one_finding_with_its_line_weights_and_ranks(
    request, name, fault, line, cause, weight
):
    size, program, options = runnable(name)
    report = request.getfixturevalue(size).report(program, fault, **options)
    assert alarms(report) == [("parallel-gradient", line)], str(report)
    (finding,) = [finding for finding in report.findings if finding.is_alarm]
    assert finding.evidence["cause"] == cause
    assert weight in finding.params
    assert 0 in finding.ranks
    assert weight in report.unproved["ranks"]


def test_weights_after_a_fault_stay_proved(two):
    report = two.report(programs.tensor_parallel, "missing")
    assert {"head.weight", "blocks.1.up.weight"}.isdisjoint(report.unproved["ranks"])


def test_a_sum_over_ranks_is_a_fault_only_beside_a_logged_mean(two):
    assert_proved(two.report(programs.data_parallel, "summed"))
    report = two.report(programs.data_parallel, "summed", logs="mean")
    assert alarms(report) == [("parallel-gradient", "backward")]


@pytest.mark.parametrize("program", [layers.owners, engines.ddp_with_unused])
def test_a_weight_that_only_one_rank_steps_or_uses_gets_the_shares_of_all(two, program):
    report = two.watch(program)
    assert (alarms(report), report.unchecked, report.coverage["ranks"]) == ([], (), 1)
    assert alarms(two.report(program, "phantom")) == [("rounding", "phantom")]


def test_ranks_that_share_out_the_steps_must_not_clip_by_their_own_norm(two):
    assert alarms(two.report(layers.owners, "own norm")) == [("parallel-gradient", "clip")]


def test_a_schedule_that_splits_backward_is_unchecked_and_keeps_no_rank_waiting(two):
    _, train, _ = runnable("interleaved")
    report = two.report(train, schedule="InterleavedZeroBubble")
    assert alarms(report) == []
    assert any("not come from a plain `backward`" in item.reason for item in report.unchecked)


def test_shards_from_one_seed_are_unchecked_and_not_blamed(two):
    report = two.report(programs.tensor_parallel, same_seed=True)
    assert alarms(report) == []
    assert any("Seed shards differently" in item.reason for item in report.unchecked)
