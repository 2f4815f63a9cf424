"""`ray job submit` on a real cluster, with the workspace on S3."""

import io
import subprocess

import numpy as np
import pytest

import xmr
from tests import servers
from tests.commands import XMR
from tests.samples import make_synthetic_arrays
from xmr.core import workspace


def test_jobs_prepare_train_and_evaluate_on_s3(s3_home, tmp_path, monkeypatch):
    arrays, source = make_synthetic_arrays(), workspace.get_home() / "pairs.npz"
    np.savez(content := io.BytesIO(), **arrays)
    source.write_bytes(content.getvalue())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/runs.db")

    with servers.start_ray_head(tmp_path, {}) as cluster:
        assert servers.submit_job(cluster, "prepare", source, "--name", "shop")["items"] == 240
        trained = servers.submit_job(cluster, "train", "shop", "--method", "smcr", "--workers", 2)
        with pytest.raises(servers.JobFailed, match="There is no model 'other'"):
            servers.submit_job(cluster, "evaluate", "other")
        command = [*XMR, "train", "shop"]
        wrong_token = cluster | {"RAY_AUTH_TOKEN": "wrong"}
        process = subprocess.run(command, env=wrong_token, capture_output=True, text=True, timeout=300)
        assert (process.returncode, "the cluster's token" in process.stderr) == (2, True), process.stderr

    assert trained["test"]["embedding"]["map"] > 2 * trained["chance"]
    assert trained["report"].startswith(s3_home)
    assert not list(tmp_path.rglob("*.parquet")) + list(tmp_path.rglob("*.safetensors"))
    response = xmr.load("shop").search(id="5", focus=0)
    shared = set(arrays["label_names"][arrays["labels"][5] > 0])
    assert all(shared & set(result["labels"]) for result in response["results"])
