"""Losses that read zero and still steer weights, after a construction by Elon Litman."""

from phantomgrad.lab._machine import Machine
from phantomgrad.lab._phantom import hidden_detach, phantom_identity, phantom_loss, transition_loss

__all__ = ["Machine", "hidden_detach", "phantom_identity", "phantom_loss", "transition_loss"]
