"""`xmr serve`."""

from __future__ import annotations

import click

from xmr.cli.output import combine_options

serve_options = combine_options(
    click.option("--host", default="127.0.0.1", help="Anything but loopback needs XMR_API_KEY."),
    click.option("--port", type=click.IntRange(1, 65535), default=8000),
    click.option("--replicas", type=click.IntRange(min=1), help="[default: as many as the load needs]"),
)


@click.command("serve")
@click.argument("model")
@serve_options
def command(model: str, host: str, port: int, replicas: int | None) -> None:
    """Serve a model's search page and HTTP API.

    MODEL is name, name@alias or name/3. The server follows an alias when it moves.
    """
    from xmr.serving.launch import serve

    serve(model, host, port, replicas)
