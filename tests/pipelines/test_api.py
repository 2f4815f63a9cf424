"""The Python functions, on the path that needs no Ray."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.samples import make_synthetic_arrays, publish_arrays
from xmr import tracking
from xmr.cli.training import describe_model
from xmr.core.errors import UserError
from xmr.pipelines import job
from xmr.pipelines.api import run_pipeline, train_model
from xmr.training.result import TrainingResult

TRAIN_AND_LIST_IMPORTS = """
import atexit, sys
from xmr.cli.app import main
try:
    main(["train", "shop", "--set", "epochs=2", "--json"])
finally:
    atexit.register(lambda: print("ray" in sys.modules))  # exit handlers of libraries must still run
"""


def test_a_small_job_imports_no_ray_and_exits_cleanly(home):
    publish_arrays("shop")
    process = subprocess.run([sys.executable, "-c", TRAIN_AND_LIST_IMPORTS], capture_output=True, text=True)
    result, has_ray = process.stdout.splitlines()
    assert (json.loads(result)["champion"], has_ray, process.returncode) == (True, "False", 0)
    assert "nanobind" not in process.stderr
    assert "<th>untrained" in Path(json.loads(result)["report"]).read_text()


def test_an_interrupted_training_resumes_exactly_outside_the_main_thread(home, skip_report, monkeypatch):
    publish_arrays("shop")
    settings = {"epochs": 4, "keep": "last"}
    write_epoch, epochs = job._EpochWriter.__call__, []

    def interrupt_once(writer, record, save_state):
        write_epoch(writer, record, save_state)
        epochs.append(record["epoch"])
        if len(epochs) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(job._EpochWriter, "__call__", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train_model("shop", settings=settings)
    with ThreadPoolExecutor() as pool:
        resumed = pool.submit(train_model, "shop", settings=settings).result()
    assert epochs == [1, 2, 3, 4]
    assert resumed["test"] == train_model("shop", name="undisturbed", settings=settings)["test"]
    histories = [
        TrainingResult.load(tracking.resolve_version(name).bundle).history for name in ("shop", "undisturbed")
    ]
    assert histories[0][-1]["loss"] == histories[1][-1]["loss"]


def test_without_test_items_it_reports_on_validation_beside_zero_shot(home):
    arrays = make_synthetic_arrays(items=120)
    arrays["split"] = np.where(arrays["split"] == "test", "train", arrays["split"])
    publish_arrays("shop", arrays | {"text": arrays["image"], "aligned": True})
    result = train_model("shop", method="cca")
    assert (result["test_split"], result["gallery"], result["zero_shot"]["recall@1"]) == ("val", 20, 1)
    summary = describe_model(result | {"search_summary": ["A line about search."]})
    for expected in (
        "Validation queries",
        "zero-shot",
        "too small",
        "recall@10 0.50",
        "\nA line about search.",
    ):
        assert expected in summary


@pytest.mark.parametrize(
    ("options", "message"), [({"workers": 0}, "workers=0"), ({"queries": "missing.csv"}, "no queries file")]
)
def test_invalid_options_raise(home, options, message):
    publish_arrays("shop")
    with pytest.raises(UserError, match=message):
        train_model("shop", **options)


def test_a_derived_name_never_replaces_another_sources_dataset(home, skip_report, tmp_path):
    for seed, directory in enumerate("ab"):
        (tmp_path / directory).mkdir()
        np.savez(tmp_path / directory / "whole.npz", **make_synthetic_arrays(items=60, seed=seed))
    assert run_pipeline(tmp_path / "a" / "whole.npz", method="cca")["model"] == "whole"
    with pytest.raises(UserError, match="--name"):
        run_pipeline(tmp_path / "b" / "whole.npz", method="cca")
    assert run_pipeline(tmp_path / "b" / "whole.npz", "whole", method="cca")["version"] == 2


def test_a_catalogue_without_pairs_is_registered_without_metrics(home, tmp_path):
    (tmp_path / "notes.csv").write_text(
        "id,text\n" + "".join(f"{n},note about topic{n % 4}\n" for n in range(20))
    )
    result = run_pipeline(tmp_path / "notes.csv", encoders="light", text_encoder="words:8")
    assert (result["test"], result["report"], result["champion"]) == (None, None, True)
    assert "no held-out pairs" in describe_model(result)
