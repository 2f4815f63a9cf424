"""`xmr search`."""

from __future__ import annotations

import json
from typing import Any

import click

from xmr.cli.output import Result, format_table, print_result

TEXT_WIDTH = 70
SHOWN_FACET_VALUES = 12


def format_line(text: str, width: int | None = None) -> str:
    """Without control characters, which a terminal would interpret."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def describe_response(response: Result) -> str:
    results = response["results"]
    signals = list(results[0].get("explanation", ())) if results else []
    rows = [
        (
            result["relevance"],
            result["score"],
            *(result["explanation"][signal] for signal in signals),
            format_line(result["id"]),
            format_line(result["text"] or "", TEXT_WIDTH),
            format_line(", ".join(result["labels"])),
        )
        for result in results
    ]
    lines = (
        [f"Searching for: {format_line(response['corrected_text'])}"] if "corrected_text" in response else []
    )
    if not response["has_match"]:
        lines.append("No item matches." + " These are only the nearest:" * bool(rows))
    if rows:
        lines.append(format_table(("relevance", "score", *signals, "id", "text", "labels"), rows))
    if labels := [
        f"{format_line(each['label'])} {each['probability']:.0%}" for each in response["query_labels"]
    ]:
        lines.append(f"\nPredicted labels: {', '.join(labels)}")
    for name, counts in response.get("facets", {}).items():
        values = [f"{format_line(value, 40)} {count:,}" for value, count in counts.items()]
        values[SHOWN_FACET_VALUES:] = ["..."] * (len(values) > SHOWN_FACET_VALUES)
        lines.append(f"{format_line(name)}: {', '.join(values)}")
    return "\n".join(lines)


def _parse_filter(_context: click.Context, _option: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(
            f'It must be JSON, such as \'{{"year": {{"$gte": 2012}}}}\': {error}'
        ) from error


@click.command("search")
@click.argument("model")
@click.option("--text", help="Search with this text. With --image, both make one query.")
@click.option("--image", type=click.Path(exists=True, dir_okay=False), help="Search with this image.")
@click.option("--id", help="Search with this item's own image and text.")
@click.option(
    "--target",
    type=click.Choice(["all", "image", "text"]),
    default="all",
    help="Match the whole item, or one modality alone.",
)
@click.option("--modality", type=click.Choice(["image", "text"]), help="Search with only this part of --id.")
@click.option("--k", type=click.IntRange(min=1), default=10, help="The number of results.")
@click.option("--offset", type=click.IntRange(min=0), default=0, help="The number of results to skip.")
@click.option("--focus", type=click.FloatRange(0, 1), help="0 ranks by labels, 1 by the exact item.")
@click.option("--label", "labels", multiple=True, help="Only items with this label. Repeatable.")
@click.option("--filter", metavar="JSON", callback=_parse_filter, help="Only items that pass this filter.")
@click.option("--facet", "facets", metavar="FIELD", multiple=True, help="Count its values. Repeatable.")
@click.option("--negative-text", help="A text to move away from.")
@click.option("--group-by", metavar="FIELD", help="One result per value of this field.")
@click.option("--min-relevance", type=click.FloatRange(0, 1), help="Leave out less relevant results.")
@click.option("--explain", is_flag=True, help="Show each signal's contribution.")
@click.option("--ranking", type=click.Choice(["embedding", "hash"]), help="With --target image or text.")
@print_result(describe_response)
def command(model: str, **query: Any) -> Result:
    """Search a model's items.

    MODEL is name, name@alias or name/3.
    """
    if (query["id"] is None) == (query["text"] is None and query["image"] is None):
        raise click.UsageError("Give --text, --image or both, or else --id.")
    import xmr

    return xmr.load(model).search(**query)
