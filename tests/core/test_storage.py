from concurrent.futures import ThreadPoolExecutor

import pytest

from xmr.core import workspace


@pytest.fixture(params=["home", "s3_home"])
def root(request):
    request.getfixturevalue(request.param)
    return workspace.get_home()


def test_files_are_written_listed_copied_and_deleted(root):
    (root / "a" / "b c%20é#.json").write_json({"text": "é"})
    (root / "a" / "inner" / "d").write_bytes(b"d")
    (root / "a").copy_to(root / "copy")
    (root / "a").delete()
    assert [child.name for child in root.list_children()] == ["copy"]
    assert (root / "copy" / "b c%20é#.json").read_json() == {"text": "é"}
    assert (root / "copy" / "inner" / "d").read_bytes() == b"d"
    assert (root / "a").list_children() == []


def test_an_interrupted_write_leaves_the_old_file(root):
    (root / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), (root / "file").create() as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (root / "file").read_bytes() == b"old"
    assert root.list_children() == [root / "file"]


def test_only_one_of_several_writers_creates_a_file(root):
    with ThreadPoolExecutor(4) as pool:
        created = list(pool.map((root / "log" / "1").write_new, [b"0", b"1", b"2", b"3"]))
    assert created.count(True) == 1
    assert (root / "log" / "1").read_bytes() == str(created.index(True)).encode()
