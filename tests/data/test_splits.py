from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seafec.data.splits import k_folds, split

seeds = st.integers(0, 1000)
keys = st.lists(st.integers(1, 30), min_size=5, max_size=8).map(
    lambda n: [k for k in range(len(n)) for _ in range(n[k])]
)


@settings(max_examples=200)
@given(keys, seeds, st.sampled_from(["labels", "groups"]))
def test_parts_hold_every_item_once_and_none_is_empty(keys, seed, kind):
    parts = split(len(keys), seed, **{kind: keys})
    assert sorted(parts.train + parts.val + parts.test) == list(range(len(keys)))
    assert all(parts)


@settings(max_examples=200)
@given(keys, seeds)
def test_each_class_trains_and_is_split_in_the_ratios(labels, seed):
    labels = [*labels, *[99] * 10]
    parts = split(len(labels), seed, labels=labels)
    assert {labels[index] for index in parts.train} == set(labels)
    for part, share in zip(parts, (0.7, 0.2, 0.1), strict=True):
        held = Counter(labels[index] for index in part)
        assert all(abs(held[label] - share * size) <= 1 for label, size in Counter(labels).items())


def test_a_rare_class_trains_wherever_it_stands():
    for labels in ([0, 0, 0, 1], [1, 0, 0, 0], [0, 0, 1, 2, 0]):
        for seed in range(20):
            assert {labels[index] for index in split(len(labels), seed, labels=labels).train} == set(labels)


@settings(max_examples=200)
@given(keys, seeds, st.integers(2, 5))
def test_folds_test_each_item_once_and_keep_groups_whole(groups, seed, k):
    folds = k_folds(len(groups), seed, k, groups=groups)
    assert sorted(index for fold in folds for index in fold.test) == list(range(len(groups)))
    for fold in folds:
        assert sum(len({groups[index] for index in part}) for part in fold) == len(set(groups))
        assert all(fold)


def test_the_seed_alone_decides():
    assert split(10, 0) == ([0, 1, 3, 4, 5, 7, 8], [2, 9], [6])  # a resumed sweep relies on this staying put
    assert split(10, 1) != split(10, 0)


def test_too_few_groups_are_refused():
    with pytest.raises(ValueError, match="groups of images: this split needs 3, and there are 2"):
        split(4, 0, groups="aabb")
