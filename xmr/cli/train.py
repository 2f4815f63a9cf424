"""`xmr train`."""

from __future__ import annotations

from typing import Any

import click

from xmr.cli import training
from xmr.cli.output import Result, print_result


@click.command("train")
@click.argument("dataset")
@click.option("--name", metavar="MODEL", help="The model's name. By default, the dataset's.")
@training.method_option
@training.release_options
@print_result(training.describe_model)
def command(**arguments: Any) -> Result:
    """Train, test, index and register a model.

    After an interruption, the same command resumes from the last checkpoint.
    """
    from xmr.pipelines.api import train_model

    return train_model(**arguments)
