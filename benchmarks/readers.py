"""Each catalogue reader on 100,000 rows, beside the plain CSV path, in CPU time.

A run validates the rows, reads and hashes one small image file for each, and stores the items, as
`xmr prepare` does before it encodes.
"""

from __future__ import annotations

import csv
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import ray.data
from openpyxl.cell import WriteOnlyCell

from benchmarks.harness import Row
from xmr.core.storage import Location
from xmr.data.sources.items import read_items
from xmr.data.sources.options import SourceOptions
from xmr.data.sources.registry import open_source
from xmr.data.sources.rejects import Rejects
from xmr.pipelines import runtime

CLASS_COUNT = 20
FLAG_NAMES = ("oak", "round", "brown", "new", "large", "outdoor")
Product = dict[str, Any]


def run(quick: bool) -> Iterator[Row]:
    row_count = 5000 if quick else 100_000
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        products = [_write_product(directory, number) for number in range(row_count)]
        baseline = _measure_rate(_write_csv(directory, products), {}, row_count)
        yield Row(f"Read {row_count:,} rows: plain CSV", "rows per CPU second", baseline)
        for title, (source, options) in _iter_sources(directory, products):
            rate = _measure_rate(source, options, row_count)
            yield Row(f"Read: {title}", "rows per CPU second", rate, baseline, "plain CSV", target=0.5)


def _write_product(directory: Path, number: int) -> Product:
    label = f"class{number % CLASS_COUNT}"
    file = directory / f"images/{label}/{number}.jpg"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(number.to_bytes(4) * 256)  # nothing decodes it
    text = f"Round oak dining table number {number}, with a matt finish and four turned legs"
    return {"id": number, "image": str(file.relative_to(directory)), "text": text, "labels": label}


def _iter_sources(directory: Path, products: list[Product]) -> Iterator[tuple[str, tuple[Any, Product]]]:
    def write_variant(convert: Callable[[Product], Product], **options: Any) -> tuple[Path, Product]:
        return _write_csv(directory, map(convert, products)), options

    def add_markup(product: Product) -> str:
        return f"<p><b>{product['text']}</b> &amp; more</p><ul><li>Oak</li><li>80&nbsp;cm</li></ul>"

    def convert_to_shopify(product: Product) -> Product:
        content = {
            "Title": product["text"],
            "Body (HTML)": add_markup(product),
            "Tags": f"{product['labels']}, oak",
        }
        return {
            "Handle": f"table-{product['id'] // 2}",
            **(dict.fromkeys(content, "") if product["id"] % 2 else content),
            "Image Src": product["image"],
            **dict.fromkeys((f"Variant field {index}" for index in range(28)), "0"),
        }

    def convert_to_woocommerce(product: Product) -> Product:
        is_variation = product["id"] % 4 == 3
        return {
            "ID": product["id"],
            "Type": "variation" if is_variation else "variable",
            "SKU": f"table-{product['id']}",
            "Name": product["text"],
            "Description": r"Oak.\n\nMatt.",
            "Categories": f"Home > {product['labels']}, Sale",
            "Images": product["image"],
            "Parent": f"table-{product['id'] - 1}" if is_variation else "",
            **dict.fromkeys((f"Field {index}" for index in range(34)), "0"),
        }

    def add_flags(product: Product) -> Product:
        return product | {name: "YN"[product["id"] >> bit & 1] for bit, name in enumerate(FLAG_NAMES)}

    yield "HTML texts", write_variant(lambda product: product | {"text": add_markup(product)})
    yield "Shopify export", write_variant(convert_to_shopify)
    yield "WooCommerce export", write_variant(convert_to_woocommerce)
    yield "six yes/no columns", write_variant(add_flags, labels=FLAG_NAMES)
    yield "float ids", write_variant(lambda product: product | {"id": float(product["id"])})
    yield (
        "file names without a suffix",
        write_variant(lambda product: product | {"image": product["image"][:-4]}),
    )
    yield (
        "Label Studio export",
        write_variant(
            lambda product: (
                product
                | {
                    "image": f"/data/local-files/?d={product['image']}",
                    "labels": json.dumps({"choices": [product["labels"]]}),
                }
            )
        ),
    )
    yield "xlsx with formatted ids", (_write_workbook(directory, products), {})
    yield "COCO export", (_write_coco(directory, products), {})
    yield "Parquet with class numbers", (_write_parquet(directory, products), {})
    yield "pandas table", (pd.DataFrame(products), {"image_folder": directory})
    yield "Arrow table", (pa.Table.from_pylist(products), {"image_folder": directory})
    yield "Hugging Face dataset", (datasets.Dataset.from_list(products), {"image_folder": directory})
    yield "class directories", (directory / "images", {})
    with runtime.connect_to_ray():  # only this process's CPU time counts
        yield (
            "Ray dataset",
            (ray.data.from_arrow(pa.Table.from_pylist(products)), {"image_folder": directory}),
        )


def _measure_rate(source: Any, keywords: Product, row_count: int) -> float:
    start = time.process_time()
    opened = open_source(source, SourceOptions.from_keywords(**keywords))
    with read_items(opened, Rejects(0), Location.of(tempfile.gettempdir())) as items:
        seconds = time.process_time() - start
        assert sum(len(item.image_keys) for item in items) == row_count
    return row_count / seconds


def _write_csv(directory: Path, products: Iterable[Product]) -> Path:
    with (file := directory / "items.csv").open("w", newline="") as stream:
        writer = csv.writer(stream)
        for number, product in enumerate(products):
            writer.writerows([product.values()] if number else [product.keys(), product.values()])
    return file


def _write_workbook(directory: Path, products: list[Product]) -> Path:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append(list(products[0]))
    for product in products:
        id_cell = WriteOnlyCell(sheet, product["id"])
        id_cell.number_format = '"AP-"000000'
        sheet.append(list((product | {"id": id_cell}).values()))
    book.save(directory / "items.xlsx")
    return directory / "items.xlsx"


def _write_coco(directory: Path, products: list[Product]) -> Path:
    document = {
        "images": [{"id": product["id"], "file_name": product["image"]} for product in products],
        "categories": [{"id": index, "name": f"class{index}"} for index in range(CLASS_COUNT)],
        "annotations": [{"image_id": p["id"], "category_id": p["id"] % CLASS_COUNT} for p in products],
    }
    (directory / "items.json").write_text(json.dumps(document, indent=1))
    return directory / "items.json"


def _write_parquet(directory: Path, products: list[Product]) -> Path:
    feature = {"_type": "ClassLabel", "names": [f"class{index}" for index in range(CLASS_COUNT)]}
    rows = [product | {"labels": product["id"] % CLASS_COUNT} for product in products]
    metadata = {"huggingface": json.dumps({"info": {"features": {"labels": feature}}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), directory / "items.parquet")
    return directory / "items.parquet"
