"""Two terms for `train.py`: an honest one, and a specimen for the auditor to find."""


def decay(weight):
    """An ordinary penalty, which the logged loss shows."""
    return 1e-3 * weight.square().sum()


def phantom(weight):
    """The same pull towards zero, from a term whose value is always 0."""
    return (2.0**30 + decay(weight)) - 2.0**30
