"""Write the stored files of this folder, with whichever phantomgrad is on the import path."""

import json
import subprocess
import sys
from pathlib import Path

import click
import torch

from phantomgrad import _catalog, lab
from phantomgrad._cli import main


def phantomgrad(arguments):
    subprocess.run([sys.executable, "-m", "phantomgrad", *arguments.split()], check=False)


def collatz(n):
    return torch.where(n % 2 == 0, n // 2, 3 * n + 1)


def options(command, words=()):
    yield " ".join(words), " ".join(o for p in command.params for o in p.opts if o[0] == "-")
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from options(command.get_command(context, name), (*words, name))


interface = {"rules": list(_catalog.RULES), "commands": dict(options(main))}
Path("interface.json").write_text(json.dumps(interface, indent=1) + "\n")

phantomgrad("run --every 1 --json run.json train.py")
phantomgrad("run --every 1 --json accepted.json --config settings.toml train.py")
phantomgrad("lab minsky double.minsky --json double.minsky.json")
phantomgrad("lab turing beaver.turing --tape 8 --json beaver.turing.json")
phantomgrad("lab life glider.rle --generations 7 --json glider.rle.json")

torch.manual_seed(0)
base = torch.randn(64, 64) * 0.02
tuned = base + torch.randn(64, 64) * 0.0005
tuned[8:16, 16:24] += 0.01
torch.save({"fc.weight": base}, "base.pt")
torch.save({"fc.weight": tuned}, "tuned.pt")
phantomgrad("diff base.pt tuned.pt --json diff.json")

machines = {}
for name, steps in (("SGD", 3), ("AdamW", 30)):
    weight = torch.nn.Parameter(torch.randn(8, 8) * 0.02)
    optimizer = getattr(torch.optim, name)([weight], lr=2.0**-10)
    machine = lab.Machine(weight, collatz, torch.tensor(27), optimizer, largest=10_000)
    for _ in range(steps):
        optimizer.zero_grad()
        machine.loss().backward()
        optimizer.step()
    machines[name] = {
        "weight": weight.data,
        "optimizer": optimizer.state_dict(),
        "state": int(machine.state),
        "phase": machine.phase,
        "indices": machine.indices,
    }
torch.save(machines, "machines.pt")
