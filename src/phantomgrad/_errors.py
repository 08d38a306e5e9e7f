"""The one error that means "your input cannot be used"."""


class InputError(ValueError):
    """Input that cannot be used. The message says what happened, why, and what to do."""
