"""`pytest --phantomgrad`: watch each test that trains, and fail that test on a finding.

pytest imports this module in every session, so it only declares the options. The work is in
`pytest_watch`, which is loaded when they ask for it.
"""

import pytest

from phantomgrad._errors import InputError


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("phantomgrad", "auditing the tests that train")
    group.addoption(
        "--phantomgrad", action="store_true", help="watch each test, and fail it on a finding"
    )
    group.addoption(
        "--phantomgrad-allow",
        action="append",
        default=[],
        metavar="NAME",
        help="accept every finding that fits this technique (repeatable)",
    )
    group.addoption(
        "--phantomgrad-strict", action="store_true", help="also fail if anything is unchecked"
    )
    group.addoption(
        "--phantomgrad-json",
        metavar="FILE",
        help="write one report for all tests, which `phantomgrad accept` and `report` read",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "phantomgrad(watch=True, allow=(), strict=False, every=None): "
        "how --phantomgrad watches this test",
    )
    if any(value for name, value in vars(config.option).items() if name.startswith("phantomgrad")):
        from phantomgrad._plugins.pytest_watch import Plugin

        try:
            config.pluginmanager.register(Plugin(config))
        except InputError as error:
            raise pytest.UsageError(str(error)) from None
