"""DeepSpeed, torchtitan and Megatron-Core. Each test runs where its framework is installed."""

import importlib.util

import pytest
from ranks import frameworks
from ranks.jobs import alarms, assert_proved


def needs(package):
    is_missing = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(is_missing, reason=f"{package} is not installed")


@pytest.mark.parametrize(
    ("size", "program", "options"),
    [
        pytest.param("two", frameworks.deepspeed, {"stage": 1}, marks=needs("deepspeed")),
        pytest.param("two", frameworks.deepspeed, {"stage": 2}, marks=needs("deepspeed")),
        pytest.param("two", frameworks.deepspeed, {"stage": 3}, marks=needs("deepspeed")),
        pytest.param("two", frameworks.torchtitan, {}, marks=needs("torchtitan")),
        pytest.param("four", frameworks.torchtitan, {}, marks=needs("torchtitan")),
        pytest.param("two", frameworks.megatron, {}, marks=needs("megatron")),
    ],
)
def test_it_is_proved_and_a_phantom_in_it_is_found(request, size, program, options):
    job = request.getfixturevalue(size)
    assert_proved(job.watch(program, **options))
    assert alarms(job.report(program, "phantom", **options)) == [("rounding", "phantom")]


@needs("megatron")
def test_megatrons_norms_of_queries_and_keys_need_their_gradients_summed(two):
    report = two.report(frameworks.megatron, "unsummed")
    assert [rule for rule, _ in alarms(report)] == ["parallel-gradient"]
    assert "decoder.layers.1.self_attention.q_layernorm.weight" in report.unproved["ranks"]
