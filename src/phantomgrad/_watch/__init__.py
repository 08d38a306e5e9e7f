"""Watch a training loop as it is: events in, steps out.

`monitor` gets torch's calls. `passes` and `steps` turn them into events for the rules in
`_rules/loop`. A step is watched in one of three ways:

- *quiet:* no value is read. `routine` only checks that the loop does what it has done before.
- *inspected:* `inspector` takes a snapshot around each access to a weight or a gradient.
- *audited:* inspected, and `audits` also records the forward pass for the one-step rules.

`scheduler` picks the steps that are not quiet. A rule sees `rule.Run` and the types in `events`.
"""

from phantomgrad._watch.watcher import watch

__all__ = ["watch"]
