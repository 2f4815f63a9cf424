"""`xmr sync`."""

from __future__ import annotations

from typing import Any

import click

from xmr.cli.index import describe_rejects
from xmr.cli.output import Result, print_result
from xmr.cli.prepare import reading_options


def describe_result(result: Result) -> str:
    from xmr.pipelines.sync import describe_sync

    return "\n".join([describe_sync(result), *describe_rejects(result.get("rejects", []))])


@click.command("sync")
@click.argument("model")
@click.argument("source", required=False)
@click.option("--force", is_flag=True, help="Sync even if that removes over half of the items.")
@reading_options
@print_result(describe_result)
def command(model: str, source: str | None, force: bool, **options: Any) -> Result:
    """Update the served items from the catalogue, without training.

    Applies the rows that were added, changed or removed since the last sync, in one commit. SOURCE and
    the options default to those of the last sync or training. MODEL is name, name@alias or name/3: all
    versions have the same items, and this one's encoders check the new rows.
    """
    from xmr.pipelines.sync import sync_collection

    return sync_collection(model, source, force=force, **options)
