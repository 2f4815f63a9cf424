"""`xmr prune`."""

from __future__ import annotations

import click

from xmr.cli.output import Result, print_result


def describe_result(result: Result) -> str:
    erase, delete, rewrite = (
        ("Would erase", "Would delete", "Would rewrite")
        if result["dry_run"]
        else ("Erased", "Deleted", "Rewrote")
    )
    lines = [f"{erase} {result['erased_item_count']:,} deleted items."]
    for heading, key in (
        (f"{delete} model versions", "deleted_versions"),
        (f"{delete} dataset versions", "deleted_datasets"),
        (f"{rewrite} dataset versions", "rewritten_datasets"),
    ):
        if result[key]:
            lines.append(f"{heading}: {', '.join(result[key])}")
    if not result["dry_run"] and (result["erased_item_count"] or result["rewritten_datasets"]):
        lines.append("Their reports were deleted. `xmr evaluate MODEL` writes a new one.")
    if result["skipped"]:
        lines += ["Skipped, so run `xmr prune` again later:", *(f"  {cause}" for cause in result["skipped"])]
    return "\n".join(lines)


@click.command("prune")
@click.option(
    "--keep-versions",
    type=click.IntRange(1),
    default=3,
    metavar="N",
    help="Keep the newest N versions of each model, besides those that have an alias or are served.",
)
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@print_result(describe_result)
def command(keep_versions: int, dry_run: bool) -> Result:
    """Delete what nothing needs, and erase deleted items for good.

    It is safe to run beside servers and trainings.
    """
    from xmr.pipelines.prune import prune_workspace

    return prune_workspace(keep_versions, dry_run)
