"""Why xmr keeps its own checkpoint file and sweep journal. If one of these fails, Ray's may do."""

import pickle
import subprocess
import sys

import pytest
from ray import tune

FAIL_BOTH_WRITES = """
import contextlib, resource, sys
from ray.train import CheckpointConfig
from ray.train.v2._internal.execution.checkpoint.checkpoint_manager import CheckpointManager
from ray.train.v2._internal.execution.storage import StorageContext
from xmr.core.storage import Location

def open_manager():
    return CheckpointManager(CheckpointConfig(), StorageContext(sys.argv[1], "run"))

manager, file = open_manager(), Location.of(sys.argv[1]) / "checkpoint.tar"
writes = manager._write_state_to_storage, lambda: file.write_bytes(b"a complete checkpoint")
for limit in (resource.RLIM_INFINITY, 5):  # the second round of writes runs out of space
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for write in writes:
        with contextlib.suppress(OSError):
            write()
print(file.read_bytes().decode())
open_manager()
"""


def test_a_failed_write_leaves_trains_checkpoints_unreadable_and_xmrs_intact(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", FAIL_BOTH_WRITES, tmp_path], capture_output=True, text=True
    )
    assert process.stdout == "a complete checkpoint\n"
    assert "CheckpointManagerInitializationError" in process.stderr.strip().splitlines()[-1]


def test_tunes_restore_runs_code_that_is_stored_in_the_workspace(tmp_path):
    class DividesOnLoad:
        def __reduce__(self):
            return divmod, (1, 0)

    (tmp_path / "tuner.pkl").write_bytes(pickle.dumps(DividesOnLoad()))
    with pytest.raises(ZeroDivisionError):
        tune.Tuner.restore(str(tmp_path), trainable=lambda config: None)
