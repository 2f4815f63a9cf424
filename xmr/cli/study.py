"""`xmr study`."""

from __future__ import annotations

import click

from xmr.cli import training
from xmr.cli.output import Result, format_table, print_result
from xmr.pipelines.api import merge_settings


def describe_study(result: Result) -> str:
    columns = [(ranking, result["metric"]) for ranking in ("embedding", "labels")]

    def build_row(name: str, summary: Result) -> list[str | None]:
        cells = (training.format_mean_and_spread(summary, result["seeds"], *column) for column in columns)
        return [name, *cells, summary.get("failure", "")]

    tables = [
        format_table(
            [group, *map(" ".join, columns), ""], [build_row(*variant) for variant in variants.items()]
        )
        for group, variants in result["groups"].items()
    ]
    return "\n\n".join([training.describe_experiment(result), *tables])


@click.command("study")
@click.argument("kind", type=click.Choice(["ablation", "sensitivity"]))
@click.argument("dataset")
@click.option("--method", default="dscgcn", help="dscgcn or smcr.")
@training.seeds_option
@training.config_options
@print_result(describe_study)
def command(
    kind: str, dataset: str, method: str, seeds: int, recipe: str, settings: dict[str, str], seed: int | None
) -> Result:
    """Repeat a paper's ablation or sensitivity study."""
    from xmr.core.progress import print_status
    from xmr.methods.registry import get_method_spec
    from xmr.training import config

    prepared = training.open_for_training(dataset)
    base = merge_settings(settings, seed)
    if kind == "ablation":
        changes = {method: {"whole": {}, **config.get_ablations(method)}}
    else:
        changes = config.get_sensitivity_variants(method)
    groups = {
        group: {
            name: config.resolve_config(method, recipe, base | change, prepared.manifest)
            for name, change in variants.items()
        }
        for group, variants in changes.items()
    }
    print_status(f"Starting Ray to study {method} on {dataset}")
    from xmr.pipelines.experiments import run_study

    return run_study(kind, prepared, groups, seeds, get_method_spec(method).study_metric)
