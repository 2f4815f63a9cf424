"""`xmr tune`."""

from __future__ import annotations

from typing import Any

import click

from xmr.cli import training
from xmr.cli.output import Result, print_result


def describe_sweep(result: Result) -> str:
    best = next(trial for trial in result["trials"] if trial["number"] == result["best_trial"])
    return (
        f"Trial {best['number']} ({best['method']}) is the best of {len(result['trials'])}, "
        f"with {best['score']:.4f} on validation.\n"
        f"{training.describe_model(result)}\nRecipe: {result['recipe']}"
    )


@click.command("tune")
@click.argument("dataset")
@click.option("--name", metavar="MODEL", help="The model's name. By default, the dataset's.")
@click.option("--method", multiple=True, default=["dscgcn"], help="A method to search. Repeatable.")
@click.option("--trials", type=click.IntRange(min=1), help="How many. 24 unless --minutes is given.")
@click.option("--minutes", type=click.FloatRange(min=0, min_open=True), help="A time budget for the trials.")
@click.option("--space", metavar="FILE", help="A YAML search space, instead of the built-in one.")
@training.release_options
@print_result(describe_sweep)
def command(**arguments: Any) -> Result:
    """Search settings, and register the best trial.

    Trials are scored on validation items. After an interruption, the same command resumes.
    """
    from xmr.pipelines.api import tune_model

    return tune_model(**arguments)
