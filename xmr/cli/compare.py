"""`xmr compare`."""

from __future__ import annotations

from typing import NamedTuple

import click

from xmr.cli import training
from xmr.cli.output import Result, format_table, print_result
from xmr.pipelines.api import merge_settings

CONTROL_METHOD = "untrained"
COLUMNS = (("embedding", "map"), ("labels", "map"), ("default", "map"), ("default", "recall@10"))


class PaperTable(NamedTuple):
    methods: tuple[str, ...]
    metrics: tuple[str, ...]  # of the `embedding` ranking; each is shown by direction and as the mean


PAPER_TABLES = {
    "dscgcn": PaperTable(
        ("scm", "seph", "acmr", "gch", "dscmr", "cpah", "ms2gah", "gcdh", "algcn", "dscgcn"), ("map",)
    ),
    "smcr": PaperTable(
        ("cca", "jfssl", "cmdn", "acmr", "dscmr", "ssacr", "smcr"), ("map@5", "map@25", "map@50")
    ),
}


def describe_comparison(result: Result) -> str:
    summaries = result["methods"]
    columns = {" ".join(column): column for column in COLUMNS}
    if result["paper"]:
        metrics = PAPER_TABLES[result["paper"]].metrics
        names = [metric + suffix for metric in metrics for suffix in ("_i2t", "_t2i", "")]
        columns = {name: ("embedding", name) for name in names} | {"labels map": ("labels", "map")}
    if any("hash" in summary.get("test", {}) for summary in summaries.values()):
        columns["hash map"] = ("hash", "map")
    groups = ("frequent", "rare") if result["ranking"] == "labels" else ()

    def build_row(name: str, summary: Result) -> list[object]:
        p_value = None if summary["p_value"] is None else f"{summary['p_value']:.2g}"
        return [
            name,
            *(
                training.format_mean_and_spread(summary, result["seeds"], *column)
                for column in columns.values()
            ),
            *((summary.get("label_ap", {}).get(group) or {}).get("mean") for group in groups),
            f"{summary['fit_seconds']['mean']:.1f}" if "test" in summary else None,
            summary.get("failure") or ("best" if name == result["best"] else p_value),
        ]

    header = [
        "method",
        *columns,
        *(f"{group} AP" for group in groups),
        "fit s",
        f"p ({result['ranking']} map)",
    ]
    rows = [build_row(name, summary) for name, summary in summaries.items()]
    return f"{training.describe_experiment(result)}\n{format_table(header, rows)}"


@click.command("compare")
@click.argument("dataset")
@click.option(
    "--methods",
    metavar="A,B,C",
    help="Methods, each optionally with a recipe, as in smcr:paper. By default, all that suit the dataset.",
)
@click.option(
    "--paper",
    type=click.Choice(list(PAPER_TABLES)),
    help="Use the methods and metrics of this paper's table.",
)
@click.option(
    "--ranking",
    type=click.Choice(["embedding", "labels", "default", "hash"]),
    default="embedding",
    help="The ranking that the paired test compares. A method that lacks it enters with embedding.",
)
@training.seeds_option
@training.config_options
@print_result(describe_comparison)
def command(
    dataset: str,
    methods: str | None,
    paper: str | None,
    ranking: str,
    seeds: int,
    recipe: str,
    settings: dict[str, str],
    seed: int | None,
) -> Result:
    """Compare methods over several seeds.

    The method untrained, which has the same rankings without trained towers, is always included.
    """
    from xmr.core.progress import print_status
    from xmr.methods.registry import METHODS, get_method_spec
    from xmr.training.config import resolve_config

    prepared = training.open_for_training(dataset)
    manifest, overrides = prepared.manifest, merge_settings(settings, seed)
    if methods:
        entries = [entry.strip() for entry in methods.split(",")]
    elif paper:
        entries = list(PAPER_TABLES[paper].methods)
    else:
        entries = [method for method in METHODS if method != "zeroshot" or manifest.encoders.aligned]
    configs = {}
    for entry in entries:
        method, _, entry_recipe = entry.partition(":")
        if entry != CONTROL_METHOD:
            configs[entry] = resolve_config(method, entry_recipe or recipe, overrides, manifest)
    # The control takes only the settings of the rankings, and always has all of them.
    supported = get_method_spec(CONTROL_METHOD).config.model_fields.keys() - {"epochs", "heads", "keep"}
    control_overrides = {key: value for key, value in overrides.items() if key in supported}
    configs[CONTROL_METHOD] = resolve_config(CONTROL_METHOD, "default", control_overrides, manifest)
    print_status(f"Starting Ray to compare {len(configs)} methods on {dataset}")
    from xmr.pipelines.experiments import compare_methods

    return compare_methods(prepared, configs, seeds, ranking) | {"paper": paper}
