"""What the commands that train share: their options, checks and summary."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from xmr.cli.output import Result, combine_options, format_table

if TYPE_CHECKING:
    from xmr.data.dataset import Dataset

SHOWN_METRICS = ("map", "map_i2t", "map_t2i", "ndcg@10", "recall@1", "recall@10")
MIN_GALLERY_SIZE = 50


def _parse_settings(
    _context: click.Context, _option: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    if malformed := [setting for setting in values if "=" not in setting]:
        raise click.BadParameter(f"{malformed[0]!r} is not KEY=VALUE, such as epochs=10.")
    return dict(setting.split("=", 1) for setting in values)


method_option = click.option(
    "--method",
    default="dscgcn",
    help="dscgcn, smcr, or a baseline such as algcn, cca or untrained.",
)
workers_option = click.option(
    "--workers", type=click.IntRange(min=1), default=1, help="DDP workers, each with a GPU if there are GPUs."
)
seeds_option = click.option("--seeds", type=click.IntRange(1, 100), default=3, help="Runs of each variant.")
config_options = combine_options(
    click.option("--recipe", default="default", help="A recipe's name, such as paper, or a YAML file."),
    click.option(
        "--set",
        "settings",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_parse_settings,
        help="Change one setting of the recipe, such as epochs=10. Repeatable.",
    ),
    click.option("--seed", type=click.IntRange(0, 2**31), help="The same seed repeats a run."),
)
# Of the commands that end in a registered model.
release_options = combine_options(
    config_options,
    workers_option,
    click.option("--queries", metavar="FILE", help="Judged queries or clicks, to fit the search to."),
)


def open_for_training(name: str) -> Dataset:
    from xmr.data.dataset import Dataset

    dataset = Dataset.open(name)
    dataset.require("train", "test")
    return dataset


def describe_model(result: Result) -> str:
    name = f"{result['model']}/{result['version']}"
    if result["test"]:
        lines = [f"{name}: {_describe_gallery(result)}", *_describe_metrics(result)]
    else:
        lines = [f"{name}: {result['dataset']} has no held-out pairs of an image and a text to test on."]
    lines += result.get("search_summary", [])
    if "verdict" in result:
        lines.append(result["verdict"])
    if result.get("sync"):
        lines.append(result["sync"]["message"])
    if result["report"]:
        lines.append(f"Report: {result['report']}")
    return "\n".join(lines)


def _describe_metrics(result: Result) -> list[str]:
    rankings = result["test"] | {"zero-shot": result["zero_shot"]}
    rows = [[name, *(metrics[key] for key in SHOWN_METRICS)] for name, metrics in rankings.items() if metrics]
    lines = [format_table(["ranking", *SHOWN_METRICS], rows)]
    if result["zero_shot"]:
        lines.append("zero-shot is the pretrained encoders alone, without training.")
    if result["test_split"] == "val":
        lines.append("The dataset has no test items. These also selected the model, so expect lower figures.")
    if result["gallery"] < MIN_GALLERY_SIZE:
        lines.append(
            f"A gallery of {result['gallery']} items is too small for these figures to mean much: "
            f"a random order has recall@10 {min(10 / result['gallery'], 1):.2f}."
        )
    if result["unlabelled"]:
        lines.append(f"{result['unlabelled']} unlabelled queries count towards recall only.")
    if result["selected_by"] == "ndcg@10":
        lines.append("Nearly all items share a label, so mAP says little: models are chosen by nDCG@10.")
    return lines


def format_mean_and_spread(summary: Result, seeds: int, ranking: str, metric: str) -> str | None:
    figure = (summary.get("test", {}).get(ranking) or {}).get(metric)
    return figure and f"{figure['mean']:.3f}" + (f" ±{figure['spread']:.3f}" if seeds > 1 else "")


def describe_experiment(result: Result) -> str:
    runs = f"Mean ± standard deviation over {result['seeds']} seeds" if result["seeds"] > 1 else "One seed"
    return f"{_describe_gallery(result)}. {runs}."


def _describe_gallery(result: Result) -> str:
    chance = "" if result["chance"] is None else f", chance mAP {result['chance']:.3f}"
    split = "Validation" if result.get("test_split") == "val" else "Test"
    return f"{split} queries of {result['dataset']} in a gallery of {result['gallery']} items{chance}"
