import json
import subprocess
import sys

import pytest

from xmr.core.errors import UserError
from xmr.methods.registry import METHODS, get_method_spec
from xmr.training.config import get_ablations, get_sensitivity_variants, load_config, resolve_config


@pytest.fixture
def manifest(dataset):
    return dataset.manifest.model_copy(
        update={"encoders": dataset.manifest.encoders.model_copy(update={"aligned": True})}
    )


@pytest.mark.parametrize("method", METHODS)
def test_everything_built_in_resolves_and_survives_json(manifest, method):
    spec = get_method_spec(method)
    assert {"default", "paper"} <= set(spec.recipes)
    for recipe in spec.recipes:
        for benchmark in (None, "nuswide", "mirflickr", "coco", "wikipedia"):
            config = resolve_config(method, recipe, {}, manifest.model_copy(update={"benchmark": benchmark}))
            assert load_config(json.loads(config.model_dump_json())) == config
            assert (config.keep == "last") == recipe.startswith("paper")
    changes = []
    for key, domain in spec.search_space.items():
        changes += [
            {key: v} for v in (domain if isinstance(domain, list) else (domain["low"], domain["high"]))
        ]
    if method in ("dscgcn", "smcr"):
        changes += get_ablations(method).values()
        changes += [
            change for values in get_sensitivity_variants(method).values() for change in values.values()
        ]
    for change in changes:
        assert change.items() <= resolve_config(method, "default", change, manifest).model_dump().items()


@pytest.mark.parametrize(
    ("benchmark", "batch", "alpha"), [("nuswide", 1024, 0.5), ("mirflickr", 64, 0.55), ("coco", 512, 0.5)]
)
def test_the_paper_recipe_has_the_papers_settings(manifest, benchmark, batch, alpha):
    c = resolve_config("dscgcn", "paper", {}, manifest.model_copy(update={"benchmark": benchmark}))
    assert (c.batch_size, c.alpha, c.beta, c.lr, c.tau, c.p) == (batch, alpha, alpha, 1e-6, 0.4, 0.5)
    assert (c.lambda1, c.lambda2, c.l1, c.l2, c.l3, c.l4) == (0.8, 0.2, 1, 1, 1, 1)
    assert (c.image_layers, c.embedding_size, c.max_sets) == ((4096, 4096), 1024, None)


def test_typed_values_override_a_recipe_file(manifest, tmp_path):
    (file := tmp_path / "mine.yaml").write_text("epochs: 7\nlr: 1e-4\ndropout: 0.1\n")
    typed = {"dropout": "0.25", "image_layers": "[64, 32]", "heads": "false", "max_sets": "null"}
    c = resolve_config("dscgcn", str(file), typed, manifest)
    assert (c.epochs, c.lr, c.dropout, c.image_layers, c.heads, c.max_sets) == (
        7,
        1e-4,
        0.25,
        (64, 32),
        False,
        None,
    )


def test_a_larger_dataset_gets_larger_batches_and_fewer_epochs(manifest):
    small, large = (
        resolve_config("dscgcn", "default", {}, manifest.model_copy(update={"pair_counts": {"train": items}}))
        for items in (1000, 200_000)
    )
    assert small.batch_size < large.batch_size and small.epochs > large.epochs


@pytest.mark.parametrize(
    ("method", "recipe", "settings", "message"),
    [
        ("dsgcn", "default", {}, "no method 'dsgcn'. Choose from: dscgcn"),
        ("dscgcn", "papr", {}, "neither a file nor a recipe of dscgcn: default, linear-head, paper"),
        ("dscgcn", "default", {"epoch": "3"}, "no setting 'epoch'. Did you mean epochs"),
        ("smcr", "default", {"lambda1": "1"}, "smcr has no setting 'lambda1'"),
        ("dscgcn", "default", {"epochs": "0"}, "epochs cannot be 0"),
        ("dscgcn", "default", {"lr": ".nan"}, "lr cannot be nan"),
        ("dscgcn", "default", {"lr": "[1"}, "Cannot read lr"),
        ("dscgcn", "default", {"method": "smcr"}, "Pass --method smcr"),
        ("dscgcn", "default", {"standardize": "false"}, "conflict"),
        ("cca", "default", {"hash_bits": "12"}, "hash_bits cannot be 12: .* multiple of 8"),
        ("dscgcn", "default", {"focus_taus": "[]"}, "focus_taus cannot be"),
        ("zeroshot", "default", {}, "needs encoders that share a space"),
    ],
)
def test_mistakes_name_their_cause(dataset, method, recipe, settings, message):
    with pytest.raises(UserError, match=message):
        resolve_config(method, recipe, settings, dataset.manifest)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("- 1", "one setting a line"),
        ("a: &a [1]\nb: *a", "aliases"),
        ("#" * 200_000, "too large"),
        ("1: 2", "no setting"),
    ],
    ids=range(4),
)
def test_a_bad_recipe_file_is_refused(tmp_path, content, message):
    (file := tmp_path / "recipe.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        resolve_config("dscgcn", str(file), {})


def test_settings_are_checked_without_torch():
    code = (
        "import sys, xmr.training.config as c; [c.resolve_config(m, 'paper', {}) for m in c.METHODS];"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
