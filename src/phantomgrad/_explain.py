"""The text of each rule, read from its module's docstring without importing torch."""

import ast
import difflib
import re

from phantomgrad._catalog import RULES, SOURCES
from phantomgrad._errors import InputError
from phantomgrad._techniques import DESCRIPTIONS

_PREFACE = """\
# The rules

This page is the output of `phantomgrad explain --markdown`. `phantomgrad explain RULE` prints one
rule. The examples of one step define a `loss_fn` for `pg.audit(loss_fn, model)`, and assume:

```python
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

model = torch.nn.Linear(4, 2)
x, y = torch.randn(8, 4), torch.randn(8, 2)
```

| rule | meaning | reported by |
|---|---|---|
"""


def text(rule: str) -> str:
    """A summary line, and then sections in Markdown."""
    name = rule.strip().lower().replace("_", "-")
    if known := DESCRIPTIONS.get(name):
        return (
            f"A technique, and not a rule: {known.title}, in which {known.what}.\n\n"
            f"Advice: {known.advice}. `--allow {name}` accepts it everywhere."
        )
    if name not in RULES:
        close = difflib.get_close_matches(name, RULES, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "`phantomgrad explain` lists them."
        raise InputError(f"There is no rule {rule!r}. {hint}")
    return ast.get_docstring(ast.parse(SOURCES[name].read_text(encoding="utf-8"))) or ""


def summary(rule: str) -> str:
    return text(rule).partition("\n")[0]


def section(rule: str) -> str:
    body = re.sub(r"^## ", "### ", text(rule), flags=re.MULTILINE)
    return f"## {rule}\n\n{body}\n"


def manual() -> str:
    rows = [
        f"| [`{rule}`](#{rule}) | {summary(rule)} | {', '.join(sorted(kinds))} |\n"
        for rule, kinds in RULES.items()
    ]
    return "\n".join([_PREFACE + "".join(rows), *map(section, RULES)])
