"""A program that uses each public name, argument and attribute of the first release."""

import json
from pathlib import Path

import torch

import phantomgrad as pg
from phantomgrad import lab
from phantomgrad.lab import specimens

torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
x = torch.randn(8, 4)


def honest():
    return model(x).square().mean()


def phantom():
    return honest() + lab.phantom_loss(model.weight, torch.ones(2, 4), constant=2.0**30)


clean = pg.audit(honest, model, strict=True, config=None)
assert isinstance(clean, pg.Report)
assert (clean.ok, clean.complete, list(clean.findings), list(clean.unchecked)) == (1, 1, [], [])
pg.assert_faithful(honest, model.parameters(), strict=True)

report = pg.audit(loss_fn=phantom, model=dict(model.named_parameters()))
(finding,) = report.findings
assert (finding.rule, finding.severity, finding.params) == ("rounding", "error", ["weight"])
assert (finding.step, finding.accepted, report.ok) == (None, None, False)
assert "(C + u) - C" in Path(finding.file).read_text("utf-8").splitlines()[finding.line - 1]
assert __file__ in [frame.file for frame in finding.stack]
assert isinstance(finding.looks_like, str | None)
assert finding.evidence
assert finding.message in " ".join(str(report).split())
(affected,) = finding.affected
assert (affected.count, affected.box, round(affected.norm**2)) == (8, ((0, 2), (0, 4)), 8)
assert 0 < affected.share <= 1
(silent,) = [term for term in report.terms if term.value == 0]
assert (round(silent.norm**2), list(silent.push)) == (8, ["weight"])
assert Path(silent.file).exists()
assert silent.line
assert json.loads(report.to_json())["schema"] == 1
assert "rounding" in report._repr_html_()

Path("accepted.toml").write_text(finding.entry)
assert pg.audit(phantom, model, config="accepted.toml").ok

for attempt, expected in (
    (lambda: pg.assert_faithful(phantom, model), AssertionError),
    (lambda: pg.audit(lambda: model(x), model), pg.InputError),
):
    try:
        attempt()
    except expected:
        continue
    raise SystemExit(f"{expected.__name__} was not raised")
assert issubclass(pg.InputError, ValueError)

optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with pg.watch(model, every=1, stop=False, strict=False, config=None) as watcher:
    for _ in range(3):
        honest().backward()
        optimizer.step()
assert [(found.rule, found.step) for found in watcher.report.findings] == [("stale-gradient", 1)]

theta = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
assert lab.phantom_identity(theta).tolist() == [0, 0, 0]
assert lab.hidden_detach(theta).tolist() == [1, 2, 3]
lab.transition_loss(theta, lambda t: t.flip(0), lr=0.5).backward()
assert theta.grad.tolist() == [-4, 0, 4]
assert specimens.json_constants(torch.zeros(5, 5, requires_grad=True), lr=1.0) == 0
