"""The name of every rule, and the kinds of report that it can appear in."""

from collections.abc import Mapping

_STEP = frozenset({"audit", "run"})
_LOOP = frozenset({"run"})
_DIFF = frozenset({"diff"})

RULES: Mapping[str, frozenset[str]] = {
    "rounding": _STEP,
    "silent-term": _STEP,
    "stop-gradient": _STEP,
    "wrong-backward": _STEP,
    "gradient-hook": _STEP,
    "recompute": _STEP,
    "precision": _STEP,
    "stale-gradient": _LOOP,
    "gradient-edit": _LOOP,
    "uneven-accumulation": _LOOP,
    "unsynced": _LOOP,
    "not-updated": _LOOP,
    "lost-update": _LOOP,
    "weight-edit": _LOOP,
    "stale-weights": _LOOP,
    "dormant-rows": _LOOP | _DIFF,
    "observer-effect": _STEP,
    "few-levels": _DIFF,
    "block-change": _DIFF,
}
"""In the order of the chain from weights to weights. Rule `a-b` is in `_rules/*/a_b.py`."""
