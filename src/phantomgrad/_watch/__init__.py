"""Watch a training loop as it is.

`loop` listens and divides time into steps. `checks` is the tier that runs at every step, and
`audits` the one that records a step in full. The other modules each observe one thing, and leave
the judgement to a rule.
"""

from phantomgrad._watch.watcher import watch

__all__ = ["watch"]
