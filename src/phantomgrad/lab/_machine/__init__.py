"""`Machine`: a state machine whose memory is weights and whose clock is an optimizer.

`site` finds the weights, `layout` says what each of them stands for, `drives` knows the gradient
that brings a weight to its target under each optimizer, and `machine` picks the targets.
"""

from phantomgrad.lab._machine.machine import Machine

__all__ = ["Machine"]
