"""What every command shares: `--json`, and a standard output that holds only the result."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

Result = dict[str, Any]


def print_result(describe: Callable[[Result], str]) -> Callable[[Callable[..., Result]], Callable[..., None]]:
    """Print a command's result with `describe`, or as JSON."""

    def decorate(command: Callable[..., Result]) -> Callable[..., None]:
        @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
        @functools.wraps(command)
        def run_command(as_json: bool, **arguments: Any) -> None:
            with contextlib.redirect_stdout(sys.stderr):  # libraries print too
                result = command(**arguments)
            click.echo(json.dumps(result) if as_json else describe(result))

        return run_command

    return decorate


def combine_options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Several click options as one, for commands that share them."""
    return lambda command: functools.reduce(lambda inner, add: add(inner), reversed(decorators), command)


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned columns, with fractions to three decimals and a dash for None."""
    cells = [["-" if c is None else f"{c:.3f}" if isinstance(c, float) else str(c) for c in r] for r in rows]
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in [header, *cells])
