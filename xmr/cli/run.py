"""`xmr run`."""

from __future__ import annotations

from typing import Any

import click

from xmr.cli import prepare, training
from xmr.cli.output import Result, print_result
from xmr.cli.serve import serve_options


def serve_afterwards(model: str, host: str, port: int, replicas: int | None) -> None:
    """Serve once the command has printed its result."""
    from xmr.serving.launch import serve

    click.get_current_context().call_on_close(lambda: serve(model, host, port, replicas))


def prepare_and_train(source: str, name: str | None, options: dict[str, Any]) -> Result:
    from xmr.core.progress import print_status
    from xmr.pipelines.api import run_pipeline

    return run_pipeline(
        source, name, on_prepared=lambda summary: print_status(prepare.format_summary(summary)), **options
    )


@click.command("run")
@click.argument("source")
@click.option("--name", help="Of the dataset and the model. By default, the source's.")
@prepare.source_options
@training.method_option
@training.release_options
@click.option("--serve", is_flag=True, help="Then serve the champion.")
@serve_options
@print_result(training.describe_model)
def command(
    source: str, name: str | None, serve: bool, host: str, port: int, replicas: int | None, **options: Any
) -> Result:
    """Prepare a source and train on it."""
    if serve:
        from xmr.serving.launch import check_address

        check_address(host, port)  # before the encoding, which can take hours
    result = prepare_and_train(source, name, options)
    if serve:
        serve_afterwards(result["model"], host, port, replicas)
    return result
