"""`xmr prepare`"""

from __future__ import annotations

from typing import Any

import click

from xmr.cli.output import Result, combine_options, print_result
from xmr.data.sources.options import COLUMN_FIELDS, SourceOptions, format_column_mapping
from xmr.encoders.presets import DEFAULT_PRESET, PRESETS

MAX_SHOWN_LABELS = 12


def _build_column_option(role: str, description: str) -> Any:
    parameter = COLUMN_FIELDS[role]
    metavar = "COLUMN" if role in ("id", "split", "group") else "COLUMNS"
    return click.option(f"--{role}", parameter, metavar=metavar, help=description)


# Their parameters are the fields of SourceOptions.
reading_options = combine_options(
    _build_column_option("image", "Image paths or web addresses. By default, found by name. '' for none."),
    _build_column_option("text", "Texts; several columns are separated by commas. '' for none."),
    _build_column_option("labels", "Labels or category paths. '' for none."),
    _build_column_option("id", "Ids. Without them, an id is derived from the image's path."),
    _build_column_option("metadata", "Other columns to store, filter by and serve with results, or `all`."),
    click.option(
        "--label-separator", metavar="MARK", help="What separates the labels in a cell, if not `|`."
    ),
    click.option(
        "--image-folder", metavar="DIRECTORY", help="Where image paths start, if not at the catalogue."
    ),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook with several catalogues."),
    click.option("--encoding", metavar="NAME", help="Of a text file that is not UTF-8, such as cp1252."),
    click.option(
        "--max-rejects",
        type=click.FloatRange(0, 1),
        default=SourceOptions.max_rejects,
        metavar="FRACTION",
        help="Fail if a larger fraction of the rows is unusable.",
    ),
)

source_options = combine_options(
    click.option(
        "--encoders",
        type=click.Choice(list(PRESETS)),
        help=f"[default: {DEFAULT_PRESET}, or light without images]",
    ),
    click.option(
        "--image-encoder",
        metavar="MODEL",
        help="Replaces the preset's: an open_clip, timm or transformers model, a directory, or vgg19:FILE.",
    ),
    click.option(
        "--text-encoder",
        metavar="MODEL",
        help="Replaces the preset's: an open_clip, sentence-transformers or transformers model, "
        "a directory, or words:SIZE.",
    ),
    reading_options,
    _build_column_option("split", "The column of train, val and test, if not `split`. '' ignores it."),
    _build_column_option("group", "Rows with the same value in this column stay in one split."),
    click.option("--split-seed", default=0, help="For the splits that xmr makes."),
)


def format_summary(result: Result) -> str:
    counts = sorted(result["label_counts"].items(), key=lambda entry: -entry[1])
    labels = [f"{name} {count:,}" for name, count in counts]
    if len(labels) > MAX_SHOWN_LABELS:
        labels[MAX_SHOWN_LABELS - 3 : -2] = ["..."]
    chance = "" if result["selected_by"] is None else f"{result['chance_map']:.3f}"
    if result["selected_by"] == "ndcg@10":
        chance += " (nearly all items share a label, so judge models by nDCG)"
    overlaps = f"{result['overlaps']:,} val or test items share an image or group with another split"
    lines = [
        ("Columns", format_column_mapping(result["columns"])),
        ("Images", f"{result['pictures']:,}" if result["pictures"] not in (0, result["items"]) else ""),
        ("Splits", ", ".join(f"{split} {count:,}" for split, count in result["splits"].items())),
        ("Labels", f"{result['labels']:,}" + (f": {', '.join(labels)}" if labels else "")),
        (
            "Rejected",
            f"{result['rejected']:,}" + (f", listed in {result['rejects']}" * bool(result["rejects"])),
        ),
        ("Unlabelled", f"{result['unlabelled']:,}" if result["unlabelled"] and labels else ""),
        ("Overlaps", overlaps if result["overlaps"] else ""),
        ("Chance mAP", chance),
        *(("Note", note) for note in result["notes"]),
    ]
    heading = f"Dataset {result['dataset']}: {result['items']:,} items"
    return "\n".join([heading, *(f"  {title:<11}{text}" for title, text in lines if text)])


@click.command("prepare")
@click.argument("source")
@click.option("--name", required=True, metavar="DATASET", help="What to call the dataset.")
@source_options
@print_result(format_summary)
def command(source: str, name: str, **settings: Any) -> Result:
    """Encode a catalogue, a directory of images, a benchmark or ready features as a dataset.

    SOURCE is a path or an s3:// URI. Run it again after a change, and only new content is encoded.
    """
    from xmr.pipelines.prepare.api import prepare_dataset

    return prepare_dataset(source, name, **settings)
