import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from xmr.core import locks, workspace


@pytest.fixture(params=["home", "s3_home"])
def any_home(request):
    request.getfixturevalue(request.param)


def test_a_lock_serializes_increments(any_home):
    counter = workspace.get_home() / "counter"
    counter.write_json(0)

    def increment_counter(_):
        with locks.hold_lock("a/b"):
            counter.write_json(counter.read_json() + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(12)))
    assert counter.read_json() == 12


def test_a_dataset_is_protected_only_during_the_block(any_home):
    with locks.protect_from_prune("shop"), locks.protect_from_prune("shop"):
        assert locks.list_protected_datasets() == {"shop"}
    assert locks.list_protected_datasets() == set()


def test_the_lease_of_a_dead_process_expires(s3_home, monkeypatch):
    (workspace.get_home() / "locks" / "a").write_bytes(b"never renewed")
    with pytest.raises(locks.LockBusy), locks.hold_lock("a", blocking=False):
        pass
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)
    with locks.hold_lock("a"):
        first = (workspace.get_home() / "locks" / "a").read_bytes()
        while (workspace.get_home() / "locks" / "a").read_bytes() == first:  # until it is renewed
            time.sleep(0.05)
    assert first != b"never renewed"
    assert not (workspace.get_home() / "locks" / "a").exists()
