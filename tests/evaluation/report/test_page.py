import base64
import io
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

from tests.samples import make_synthetic_arrays, publish_arrays
from xmr.encoders.images import create_thumbnail
from xmr.evaluation.report import curves, galleries
from xmr.evaluation.report import sample as sampling
from xmr.evaluation.report.labels import compute_label_scores
from xmr.evaluation.report.page import render_report
from xmr.evaluation.report.sample import ReportSample
from xmr.model import pair_metrics
from xmr.model.model import Model
from xmr.training.config import resolve_config
from xmr.training.data import TrainingData
from xmr.training.loop import fit

MARKUP = '</title><script>document.title="ran"</script><img src=x onerror=alert(1)>'
LABELS = ['"><b id="made">', "$x^$ \\frac", "{{ 7 * 7 }}", "图片 \x0b מילה", "_hidden"]


def make_arrays(**changes):
    made = make_synthetic_arrays(180) | {"label_names": np.array(LABELS), "aligned": True}
    return made | {"text": np.hstack([made["text"], made["text"][:, :8]])} | changes


def add_images_and_texts(dataset):
    image = create_thumbnail(Image.new("RGB", (40, 30), "teal"))
    for file in dataset.files:
        table = pq.read_table(file.path)
        texts = [[f"{MARKUP} {id_}"] for id_ in table["id"].to_pylist()]
        for name, values in {"text": texts, "thumbnail": [image] * len(table)}.items():
            table = table.set_column(table.column_names.index(name), name, pa.array(values))
        pq.write_table(table, file.path)


@pytest.fixture(scope="module")
def trained():
    dataset = publish_arrays("reported", make_arrays())
    add_images_and_texts(dataset)
    config = resolve_config("dscgcn", "default", {"epochs": 3}, dataset.manifest)
    return dataset, fit(config, TrainingData.load(dataset, config))


@pytest.fixture(scope="module")
def sample(trained):
    return ReportSample.of(trained[1].model, trained[0].read("test"))


def render_test_report(model, dataset, pairs=None, **options):
    pairs = pairs or dataset.read("test")
    return render_report(
        MARKUP, model, dataset, pairs, pair_metrics.evaluate_rankings(model, pairs), **options
    )


@pytest.fixture(scope="module")
def html(trained):
    dataset, fitted = trained
    extras = {name: getattr(fitted, name) for name in ("history", "best_epoch", "diagnostics")}
    zero_shot = pair_metrics.evaluate_ranking(Model.build_zero_shot(LABELS), dataset.read("test"))
    extras["baselines"] = {"zero-shot": zero_shot, "untrained": None}
    extras["notes"] = [MARKUP]
    return render_test_report(
        fitted.model, dataset, facts={"note": MARKUP}, config={"recipe": MARKUP}, **extras
    )


def parse_plots(html):
    """The words in each plot, by caption. Parsing proves that each is well-formed."""
    found = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)" alt="Plot: ([^"]*)"', html)
    return {caption: set(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for svg, caption in found}


def parse_table_row(html, name):
    return re.findall(r"<td[^>]*>([^<]*)", re.search(rf"<th>{name} .*?</tr>", html, re.S)[0])


def simulate_random_ap(sample):
    """Each query's mean AP over many random orders."""
    relevant = sample.compute_relevance("i2t")
    hits = np.random.default_rng(0).permuted(np.stack([relevant] * 1000), axis=2)
    precisions = hits.cumsum(axis=2) / np.arange(1, hits.shape[2] + 1)
    return ((precisions * hits).sum(axis=2) / hits.sum(axis=2)).mean(axis=0)


def test_a_label_with_few_items_is_not_ranked_among_the_weakest(trained, sample):
    labels = sample.pairs.labels.copy()
    labels[:, -1] = np.arange(len(labels)) == 0
    ranked, _, rare = render_test_report(
        sample.model, trained[0], replace(sample.pairs, labels=labels)
    ).partition("rare-labels")
    assert "<bdi>_hidden <small>" not in ranked and "<bdi>_hidden <small>1<" in rare


def test_the_table_has_the_metrics_beside_chance_and_zero_shot(html, trained, sample):
    for name, model, ranking in [
        ("labels", sample.model, "labels"),
        ("zero-shot", Model.build_zero_shot(LABELS), "default"),
    ]:
        metrics = pair_metrics.evaluate_ranking(model, sample.pairs, ranking)
        assert parse_table_row(html, name)[::8] == [f"{metrics['map']:.3f}", f"{metrics['recall@10']:.3f}"]
    assert float(parse_table_row(html, "chance")[0]) == pytest.approx(
        simulate_random_ap(sample).mean(), abs=4e-3
    )
    assert parse_table_row(html, "chance")[8] == f"{10 / len(sample.pairs):.3f}"


def test_every_plot_is_there_with_labels_as_written(html):
    found = parse_plots(html)
    assert len(found) == 10
    assert {"$x^$ \\frac", '"><b id="made">', "_hidden"} <= found["Label graph, as learned"]
    assert {"image", "text", "label set"} <= found["t-SNE of the embeddings of the commonest label sets"]
    assert {"zero-shot", "chance", "default"} <= found["Precision and recall, text to image"]


def test_in_a_browser_text_stays_text_and_nothing_is_fetched(html, tmp_path):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("Chromium is not on PATH")
    (file := tmp_path / "report.html").write_text(html, encoding="utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 390, "height": 800}
        )
        seen = []
        page.on("request", lambda request: seen.append(request.url))
        page.on("console", lambda message: seen.append(message.text))
        page.goto(file.as_uri())
        assert seen == [file.as_uri()]
        assert page.inner_text("h1") == MARKUP and page.locator("script, #made, [onerror]").count() == 0
        assert "{{ 7 * 7 }}" in page.inner_text("#labels") and MARKUP in page.inner_text("#queries")
        assert page.locator(".results li").count() == 10 * page.locator(".query").count() >= 120
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    image = base64.b64decode(re.search(r"data:image/jpeg;base64,([^\"]*)", html)[1])
    assert Image.open(io.BytesIO(image)).size == (40, 30)


def test_precision_at_each_recall_matches_a_loop():
    rng = np.random.default_rng(0)
    scores, relevant = rng.random((20, 30)), rng.random((20, 30)) < np.linspace(0, 0.6, 20)[:, None]

    def compute_by_loop(row, recall):
        found = np.cumsum(relevant[row, np.argsort(-scores[row])])
        rank = next(rank for rank, hits in enumerate(found, 1) if hits / found[-1] >= recall - 1e-9)
        return found[rank - 1] / rank

    rows = np.flatnonzero(relevant.any(axis=1))
    expected = [np.mean([compute_by_loop(row, recall) for row in rows]) for recall in curves.RECALLS]
    np.testing.assert_allclose(curves.compute_precision_at_recalls(scores, relevant), expected)


def compute_precisions(sample, direction):
    rows = zip(sample.compute_relevance(direction), sample.compute_scores(direction), strict=True)
    return np.array([average_precision_score(*row) for row in rows])


def test_a_labels_score_is_the_mean_ap_of_its_queries(sample):
    expected, scores = compute_precisions(sample, "t2i"), compute_label_scores(sample, LABELS)
    assert len(scores) == len(LABELS)
    for score in scores:
        queries = sample.pairs.labels[:, LABELS.index(score.name)]
        assert score.chance == pytest.approx(simulate_random_ap(sample)[queries].mean(), abs=6e-3)
        assert score.t2i == pytest.approx(expected[queries].mean(), abs=1e-3)


def test_galleries_hold_the_extremes_in_rank_order(sample):
    found, expected = galleries.select_example_queries(sample, "i2t"), compute_precisions(sample, "i2t")
    assert found["Best"][0].precision == pytest.approx(expected.max(), abs=2e-3)
    assert (worst := found["Worst"][0]).precision == pytest.approx(expected.min(), abs=2e-3)
    assert [result.item for result in worst.results] == np.argsort(-sample.compute_scores("i2t")[worst.item])[
        :10
    ].tolist()
    among_images = galleries.select_example_queries(sample, "i2i")["Best"]
    assert among_images and not any(result.own for query in among_images for result in query.results)


def test_a_result_shows_the_text_that_matched(sample):
    pairs = sample.pairs
    texts = np.stack([np.zeros_like(pairs.image), pairs.image], axis=1).reshape(2 * len(pairs), -1)
    pairs = replace(pairs, text=texts, text_keys=np.arange(len(texts)), text_counts=2 * pairs.text_counts)
    first = galleries.select_example_queries(ReportSample.of(Model.build_zero_shot(LABELS), pairs), "i2t")[
        "Best"
    ][0].results[0]
    assert first.own and first.text == 1


def test_a_large_test_set_is_sampled_and_says_so(sample, monkeypatch, home):
    monkeypatch.setattr(sampling, "MAX_TEXTS", 20)
    pairs, twice = sample.pairs, np.repeat(np.arange(len(sample.pairs)), 2)
    pairs = replace(
        pairs, text=pairs.text[twice], text_keys=pairs.text_keys[twice], text_counts=2 * pairs.text_counts
    )
    assert "10 random test items" in render_test_report(
        sample.model, publish_arrays("ready", make_arrays()), pairs
    )


@pytest.mark.parametrize("items", [1, 2, 12])
def test_few_items_without_labels_or_training(home, items):
    dataset = publish_arrays("bare", make_arrays(labels=np.zeros((180, 5))))
    html = render_test_report(
        Model.build_zero_shot(LABELS), dataset, dataset.read("test").take(np.arange(items))
    )
    assert (
        parse_table_row(html, "embedding")[0] == "\N{EN DASH}"
        and "Some queries" in html
        and "Training" not in html
    )


def test_transfer_shows_each_set_of_label_names_in_its_place(trained, home):
    made = make_arrays(aligned=False)
    other = publish_arrays(
        "other", made | {"labels": made["labels"][:, :2], "label_names": np.array(["hot", "cold"])}
    )
    html = render_test_report(trained[1].model, other, diagnostics=trained[1].diagnostics)
    assert "<bdi>hot <small>" in html and "_hidden" in parse_plots(html)["Label graph, as learned"]
    assert "<th>zero-shot" not in html
