"""`xmr index`."""

from __future__ import annotations

from typing import Any

import click

from xmr.cli.output import Result, print_result
from xmr.cli.prepare import reading_options

MAX_SHOWN_REJECTS = 10


def describe_rejects(rejects: list[Result]) -> list[str]:
    if not rejects:
        return []
    heading = f"Rejected {len(rejects):,}" + (" (--json lists all):" if rejects[MAX_SHOWN_REJECTS:] else ":")
    return [heading, *(f"  line {r['line']}, {r['id']!r}: {r['cause']}" for r in rejects[:MAX_SHOWN_REJECTS])]


def describe_result(result: Result) -> str:
    changes = ", ".join(
        f"{result[kind]:,} {kind}" for kind in ("added", "replaced", "removed") if result[kind]
    )
    heading = f"{result['model']} has {result['items']:,} items: {changes}."
    return "\n".join([heading, *describe_rejects(result["rejects"])])


@click.command("index")
@click.argument("model")
@click.argument("arguments", nargs=-1, required=True, metavar="SOURCE | --remove ID...")
@click.option("--remove", is_flag=True, help="Remove the items with these ids.")
@reading_options
@print_result(describe_result)
def command(model: str, arguments: tuple[str, ...], remove: bool, **options: Any) -> Result:
    """Add, replace or remove items beside the catalogue, all or none.

    SOURCE is read with the column options of the last sync or training. A row replaces the item with its
    id. Running servers and every version of MODEL get the changes.
    """
    if not remove and len(arguments) > 1:
        raise click.UsageError("Give one SOURCE, or --remove with ids.")
    from xmr.pipelines.sync import index_source, remove_items

    return remove_items(model, arguments) if remove else index_source(model, arguments[0], **options)
