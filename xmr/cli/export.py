"""`xmr export`."""

from __future__ import annotations

import click

from xmr.cli.output import Result, print_result


@click.command("export")
@click.argument("model")
@click.argument("output_path")
@print_result(lambda result: f"Wrote {result['item_count']:,} items to {result['output_path']}.")
def command(model: str, output_path: str) -> Result:
    """Write the ids and vectors of the served items as Parquet.

    Each space of MODEL gives two columns, such as image_embedding and text_embedding. A cell lists one
    vector for each of the item's images or texts. OUTPUT_PATH is a file or an s3:// URI.
    """
    from xmr.pipelines.export import export_vectors

    return export_vectors(model, output_path)
