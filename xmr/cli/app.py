"""The `xmr` command."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence

import click

from xmr.core import environment
from xmr.core.errors import RunError, UserError

# Each is the `command` of the module of that name.
COMMANDS = (
    *("demo", "run", "prepare", "train", "tune", "evaluate", "compare", "study"),
    *("sync", "index", "search", "serve", "promote", "prune", "export", "list", "ui"),
)


class LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"xmr.cli.{cmd_name}").command if cmd_name in COMMANDS else None


@click.group(
    cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="xmr")
def xmr() -> None:
    """Search images by text and text by images. Start with `xmr demo`."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command as the whole program. From Python, call the functions that `xmr` exports instead."""
    environment.configure()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    # Collecting among the objects of a few thousand imported modules takes seconds.
    gc.set_threshold(200_000)
    exit_status = 1
    atexit.register(lambda: _exit_without_teardown(exit_status))  # registered first, so it runs last
    try:
        xmr.main(arguments, prog_name="xmr")
    except SystemExit as error:  # click always ends with one
        exit_status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
    except (UserError, RunError, OSError) as error:
        if os.environ.get("XMR_DEBUG"):
            raise
        click.echo(f"Error: {error}", err=True)
        exit_status = 2 if isinstance(error, UserError) else 1
        sys.exit(exit_status)


def _exit_without_teardown(status: int) -> None:
    """Destroying the imported modules takes up to two seconds, and can print nanobind's leak report."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # closed, or a broken pipe
            stream.flush()
    os._exit(status)
