"""A job that several commands run gives one report, in which nothing is lost."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from click.testing import CliRunner
from ranks import programs
from ranks.jobs import watching

from phantomgrad._cli import main
from phantomgrad._report import merge
from phantomgrad._report.model import Finding, Report, Timeline
from phantomgrad._run import parts

ROOT = Path(__file__).parents[2]
TRAIN = """
import sys, torch, torch.distributed as dist

rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    optimizer.zero_grad()
    y = model(torch.randn(2, 4))
    (y.square() + rank * ((2.0**30 + y) - 2.0**30)).mean().backward()
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
"""


def report_with(*rules):
    findings = tuple(Finding(rule=rule, severity="error", message=rule) for rule in rules)
    return merge.merge([Report(kind="run", findings=findings, timeline=Timeline(1, (0,)))])


def rules_in(report):
    return {finding.rule for finding in report.findings}


def test_the_first_rank_has_the_findings_of_a_machine_that_shares_no_disk_with_it(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    commands = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        command = [sys.executable, "-m", "phantomgrad", "run", "--json", "report.json"]
        command += ["../train.py", rank, str(tmp_path / "store")]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        commands.append(subprocess.Popen(command, cwd=tmp_path / rank, env=environment))
    assert [command.wait(300) for command in commands] == [10, 10]
    found = json.loads((tmp_path / "0" / "report.json").read_text())["findings"]
    assert [(finding["rule"], finding["ranks"]) for finding in found] == [("rounding", [1])]
    saved = list(map(str, tmp_path.glob("?/report.json.parts/*.json")))
    merged = CliRunner().invoke(main, ["report", *saved])
    assert (len(saved), merged.exit_code) == (2, 10)


def test_a_clean_command_does_not_erase_a_finding_on_a_shared_disk(tmp_path):
    path = tmp_path / "report.json"
    list(parts.growing(parts.Part("job", 1), report_with("rounding"), path))
    (last,) = parts.growing(parts.Part("job", 0), report_with(), path)
    assert rules_in(last) == {"rounding"}


def test_a_part_that_comes_while_the_report_is_written_has_it_written_again(tmp_path):
    path = tmp_path / "report.json"
    slow = parts.growing(parts.Part("job", 0), report_with(), path)
    assert rules_in(next(slow)) == set()
    list(parts.growing(parts.Part("job", 1), report_with("rounding"), path))
    assert [rules_in(report) for report in slow] == [{"rounding"}]


def test_an_earlier_job_leaves_nothing_in_a_later_report(tmp_path):
    path = tmp_path / "report.json"
    list(parts.growing(parts.Part("earlier", 1), report_with("rounding"), path))
    (last,) = parts.growing(parts.Part("later", 0), report_with(), path)
    assert rules_in(last) == set()


@pytest.mark.parametrize(
    ("step", "tasks", "expected"),
    [("0", "8", parts.Part("slurm.77.0", 3)), ("0", "1", None), ("", "8", None)],
)
def test_slurm_tasks_are_one_job_even_if_they_never_meet(monkeypatch, step, tasks, expected):
    for name, value in {"JOB_ID": "77", "STEP_ID": step, "PROCID": "3", "NTASKS": tasks}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert parts.part_of([]) == expected


def test_the_bug_in_the_example_is_found_as_the_page_says(tmp_path):
    page = (ROOT / "docs/ranks.md").read_text("utf-8")
    script = Path(shutil.copy(ROOT / "examples/tensor_parallel/train.py", tmp_path))
    assert page.split("```py\n")[1].split("```")[0] in script.read_text("utf-8")
    command = [sys.executable, "-m", "phantomgrad", "run", "-m", "torch.distributed.run"]
    command += ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", "train.py"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 10, result.stderr
    assert page.split("\n...\n")[1] in result.stderr


def keys_left(rank):
    report, _ = watching(rank, programs.contrastive)
    dist.barrier()
    keys = dist.distributed_c10d._get_default_store().list_keys()
    return report.coverage["ranks"], [key for key in keys if "phantomgrad" in key]


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="this torch cannot list a store")
def test_no_key_stays_in_the_store(two):
    assert two.run(keys_left) == [(1, [])] * 2
