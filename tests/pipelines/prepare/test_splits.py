import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xmr.core.errors import UserError
from xmr.pipelines.prepare.splits import (
    NO_GROUP,
    TEST,
    TRAIN,
    UNASSIGNED,
    VAL,
    assign_splits,
    compute_unit_hashes,
    count_overlaps,
)

HASHES = 1 - np.random.default_rng(0).random(30_000)


def assign_all(hashes, test_items=None):
    return assign_splits(hashes, np.full(len(hashes), UNASSIGNED), test_items)


@given(st.lists(st.tuples(st.integers(0, 20), st.none() | st.integers(21, 30)), min_size=1, max_size=30))
def test_units_are_the_chains_of_shared_images_and_groups(rows):
    images = np.array([HASHES[image] for image, _ in rows])
    groups = np.array([NO_GROUP if group is None else HASHES[group] for _, group in rows])
    linked = (images[:, None] == images) | ((groups[:, None] == groups) & (groups != NO_GROUP))
    for _ in rows:
        linked = linked @ linked
    hashes = compute_unit_hashes(images, groups)
    np.testing.assert_array_equal(hashes[:, None] == hashes, linked)


def test_the_fractions_hold_and_new_rows_move_no_old_ones():
    splits = assign_all(HASHES)
    np.testing.assert_allclose(np.bincount(splits) / len(splits), [0.8, 0.1, 0.1], atol=0.01)
    np.testing.assert_array_equal(assign_all(HASHES[:200]), splits[:200])


def test_a_group_keeps_its_split_as_it_gains_images():
    groups = np.resize(HASHES[-50:], 500)
    before, after = (assign_all(compute_unit_hashes(HASHES[:count], groups[:count])) for count in (50, 500))
    np.testing.assert_array_equal(after, np.resize(before, 500))


@given(st.lists(st.floats(0.001, 1), min_size=3, max_size=8, unique=True))
def test_no_split_of_a_tiny_collection_is_empty(hashes):
    assert set(assign_all(np.array(hashes))) == {TRAIN, VAL, TEST}


def test_two_groups_cannot_make_three_splits():
    with pytest.raises(UserError, match="there are 2"):
        assign_all(np.resize(HASHES[:2], 100))


def test_a_benchmark_gets_exactly_its_test_size_with_duplicates_together():
    hashes = np.concatenate([HASHES[:15_000], HASHES[:5015]])
    splits = assign_all(hashes, 2000)
    assert np.bincount(splits).tolist() == [18_015, 0, 2000]
    assert count_overlaps(hashes, splits) == 0


def test_unassigned_rows_follow_their_duplicates_and_leave_a_given_test_set_alone():
    hashes = np.concatenate([HASHES[:2], HASHES[:1000]])
    splits = assign_splits(hashes, np.array([TEST, TRAIN] + [UNASSIGNED] * 1000))
    assert splits[:4].tolist() == [TEST, TRAIN, TEST, TRAIN]
    assert set(splits[4:]) == {TRAIN, VAL}


def test_overlaps_count_the_later_split():
    assert count_overlaps(HASHES[[0, 0, 0, 1, 1, 2]], np.array([TRAIN, TEST, TEST, VAL, TEST, TEST])) == 3
