"""`%%phantomgrad`: watch the training in one cell of a notebook."""

# IPython's magics have no annotations.
# mypy: allow-untyped-calls, allow-untyped-decorators

import ast
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display

import phantomgrad
from phantomgrad._errors import InputError
from phantomgrad._report.model import Report


@magics_class
class PhantomgradMagics(Magics):
    @magic_arguments()
    @argument("name", nargs="?", help="A variable to keep the report in.")
    @argument("--allow", action="append", default=[], metavar="NAME", help="Accept a technique.")
    @argument("--every", type=int, metavar="N", help="Audit every Nth step in full.")
    @argument("--stop", action="store_true", help="Raise at the first error.")
    @argument("--strict", action="store_true", help="Also fail if anything is unchecked.")
    @argument("--config", metavar="FILE", help="Read settings here.")
    @cell_magic
    def phantomgrad(self, line: str, cell: str) -> Report:
        """Run the cell under `phantomgrad.watch`. The cell's result is the report."""
        options = vars(parse_argstring(self.phantomgrad, line))
        if (name := options.pop("name")) is not None and not name.isidentifier():
            raise UsageError(f"{name!r} cannot be the name of a variable for the report.")
        try:
            watcher = phantomgrad.watch(**options)
        except InputError as error:
            raise UsageError(str(error)) from None
        assert self.shell is not None
        try:
            with watcher:
                value = _run(self.shell, cell)
        except BaseException:  # Training is often ended by the stop button.
            if not watcher.report.is_empty:
                display(watcher.report)
            raise
        finally:
            if name:
                self.shell.user_ns[name] = watcher.report
        if value is not None:
            display(value)
        return watcher.report


def _run(shell: InteractiveShell, cell: str) -> Any:
    """The value of the cell's last expression.

    `shell.run_cell` would swallow an exception, and "Run All" would go on past it.
    """
    # The blank line stands for the magic's, so that line numbers are those in the editor.
    text = "\n" + shell.transform_cell(cell)
    name = shell.compile.cache(text, shell.execution_count)
    tree = shell.transform_ast(ast.parse(text, name))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, name, "exec"), shell.user_global_ns, shell.user_ns)
    if last is None:
        return None
    code = compile(ast.Expression(last.value), name, "eval")
    return eval(code, shell.user_global_ns, shell.user_ns)
