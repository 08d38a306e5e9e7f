"""A command group that loads each command from a module of its own."""

import errno
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import click

from phantomgrad._errors import InputError


class _BadInput(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    """Finds command NAME as `command` in `phantomgrad._cli.<modules[NAME]>`.

    An `InputError` from a command becomes its message and exit status 2, with no traceback.
    """

    def __init__(self, *args: Any, modules: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._modules = modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._modules:
            return None
        command: click.Command = import_module(f"{__package__}.{self._modules[cmd_name]}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise _BadInput(str(error)) from error
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise _BadInput("Cannot write the output: the disk is full.") from error
