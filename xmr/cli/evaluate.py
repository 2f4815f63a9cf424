"""`xmr evaluate`."""

from __future__ import annotations

from typing import Any

import click

from xmr.cli.output import Result, format_table, print_result
from xmr.cli.search import format_line
from xmr.cli.training import describe_model

MIN_GALLERY_SIZE = 200  # below this, ten results are over a twentieth of the items


def describe_evaluation(result: Result) -> str:
    judged = result.get("queries")
    return "\n\n".join(
        [describe_model(result), *([_describe_queries(judged)] if isinstance(judged, dict) else [])]
    )


def _describe_queries(judged: Result) -> str:
    rows = [
        [
            format_line(name, 30),
            scores["count"],
            scores["ndcg@10"],
            scores["intervals"] and "{:.3f} to {:.3f}".format(*scores["intervals"]["ndcg@10"]),
            *(scores[metric] for metric in ("recall@1", "recall@10", "mrr")),
            *(baseline["ndcg@10"] for baseline in scores["baselines"].values()),
        ]
        for name, scores in (("all", judged), *judged["by_query_type"].items())
    ]
    header = [
        "queries",
        "count",
        "ndcg@10",
        "95% interval",
        "recall@1",
        "recall@10",
        "mrr",
        *judged["baselines"],
    ]
    lines = [
        f"Judged queries in {judged['gallery']:,} items. The last three columns are the baselines' nDCG@10.",
        format_table(header, rows),
    ]
    for kind, article in (("answerable", "a"), ("unanswerable", "no")):
        if (fraction := judged["has_match"][kind]) is not None:
            lines.append(f"has_match is true for {fraction:.0%} of the queries with {article} relevant item.")
    if judged["unknown_id_count"]:
        lines.append(
            f"{judged['unknown_id_count']:,} judged ids are not in the collection, and are left out."
        )
    if judged["gallery"] < MIN_GALLERY_SIZE:
        lines.append("The collection is so small that figures at rank 10 are easy. Judge by recall@1.")
    return "\n".join(lines)


@click.command("evaluate")
@click.argument("model")
@click.argument("dataset", required=False)
@click.option(
    "--gallery",
    type=click.Choice(["test", "train"]),
    default="test",
    help="The split that test pairs search.",
)
@click.option(
    "--report", metavar="FILE", help="Where to write the HTML report. By default, in the workspace."
)
@click.option("--queries", metavar="FILE", help="Also score these judged queries, beside three baselines.")
@print_result(describe_evaluation)
def command(**arguments: Any) -> Result:
    """Test a model, and write its HTML report.

    Another DATASET is encoded with the model's own encoders, and judged by its own labels.
    """
    from xmr.pipelines.evaluate import evaluate_model

    return evaluate_model(**arguments)
