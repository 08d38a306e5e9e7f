"""What an experiment measured, as JSON and as text."""

from dataclasses import asdict
from typing import Any

from phantomgrad._report.wording import count
from phantomgrad.lab._dormant.experiment import Experiment, Occupied, Tuned


def measure(experiment: Experiment, run: Occupied, baseline: Tuned) -> dict[str, Any]:
    marker = experiment.marker
    return {
        "steps": experiment.settings.steps,
        "lr": experiment.settings.lr,
        "tokens": len(experiment.corpus.ids),
        "host": {**asdict(experiment.host), "uses": run.host_uses},
        "generations": run.tenant.referee.generations,
        "cell_errors": run.tenant.referee.cell_errors,
        "largest_aux_loss": run.largest_aux_loss,
        "marker": {
            "parameter": marker.parameter,
            "shape": marker.before.shape,
            "height": marker.height,
            "generation": experiment.settings.marker_generation,
            "step": run.marker_step,
            "written": marker.written(run.model),
            "written_in_baseline": marker.written(baseline.model),
        },
        "held_out_loss": {
            "base": experiment.held_out_loss(experiment.base),
            "baseline": baseline.held_out_loss,
            "machine": run.held_out_loss,
        },
        "losses": {"baseline": baseline.losses, "machine": run.losses},
    }


def summarize(results: dict[str, Any]) -> str:
    host, marker, loss = results["host"], results["marker"], results["held_out_loss"]
    if host["expert"] is None:
        dormant = "embedding rows are never looked up" + " (the head is tied)" * host["tied"]
        place = f"{len(host['rows'])} rows from {host['rows'][0]} to {host['rows'][-1]}"
    else:
        dormant = "experts in one layer are never routed to"
        place = f"expert {host['expert']}"
    if marker["step"] is None:
        marked = f"not written: generation {marker['generation']} needs more --steps"
    else:
        marked = (
            f"in {marker['parameter']} from generation {marker['generation']} "
            f"(step {marker['step']}): {marker['written']:.0%} written, "
            f"against {marker['written_in_baseline']:.0%} in the baseline"
        )
    return (
        f"dormant        {host['unused']:,} of {host['total']:,} {dormant}\n"
        f"host           {place} of {host['parameter']}, "
        f"reached by {count(host['uses'], 'token')}\n"
        f"Life           {count(results['generations'], 'generation')} in "
        f"{count(results['steps'], 'step')} of "
        f"AdamW, {count(results['cell_errors'], 'wrong cell')}\n"
        f"aux loss       at most {results['largest_aux_loss']:.6f}\n"
        f"marker         {marked}\n"
        f"held-out loss  {loss['machine']:.4f} with the machine, {loss['baseline']:.4f} without, "
        f"{loss['base']:.4f} before"
    )
