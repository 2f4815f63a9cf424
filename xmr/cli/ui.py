"""`xmr ui`."""

from __future__ import annotations

import click


@click.command("ui")
@click.option("--port", type=click.IntRange(1, 65535), default=5000)
def command(port: int) -> None:
    """Show the workspace's runs and models in the MLflow UI."""
    from xmr.tracking.ui import serve_ui

    serve_ui(port)
