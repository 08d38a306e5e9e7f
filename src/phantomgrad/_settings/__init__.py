"""The user's `[tool.phantomgrad]` table: which findings they accept, and when a run fails."""

from phantomgrad._settings.acceptance import FAIL_LEVELS, Settings
from phantomgrad._settings.entry import AcceptEntry
from phantomgrad._settings.pyproject import allowing, load

__all__ = ["FAIL_LEVELS", "AcceptEntry", "Settings", "allowing", "load"]
