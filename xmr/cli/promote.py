"""`xmr promote`."""

from __future__ import annotations

import click

from xmr.cli.output import Result, print_result


@click.command("promote")
@click.argument("model")
@print_result(lambda result: f"{result['model']}/{result['version']} is the champion.")
def command(model: str) -> Result:
    """Make a version the champion, or roll back to it.

    MODEL is name/3 or name@alias. Its index is built first, and running servers then switch to it. The
    items do not change.
    """
    from xmr.pipelines.champion import promote_version

    version = promote_version(model)
    return {"model": version.name, "version": version.version}
