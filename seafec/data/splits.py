"""Seeded splits and folds, balanced by class or kept apart by group."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

Keys = Sequence[Hashable] | None


class Split(NamedTuple):
    """Sorted indices into the caller's items."""

    train: list[int]
    val: list[int]
    test: list[int]


def split(
    count: int, seed: int, ratios: Sequence[float] = (7, 2, 1), *, labels: Keys = None, groups: Keys = None
) -> Split:
    """Split `count` items by `ratios` (train, val, test). Only a part whose ratio is 0 is empty.

    With `labels`, each class is split in those ratios, and always reaches the training part.
    With `groups`, items of one group (a source photo, a video) stay together.
    """
    return Split(*_deal(range(count), seed, ratios, labels, groups))


def k_folds(
    count: int, seed: int, k: int, *, labels: Keys = None, groups: Keys = None, val: float = 0.2
) -> list[Split]:
    """`k` splits whose test parts hold every item once. A share `val` of the remainder validates."""
    if k < 2:
        raise ValueError(f"Cross-validation needs at least 2 folds, not {k}.")
    splits = []
    for test in _deal(range(count), seed, [1] * k, labels, groups, folds=True):
        rest = sorted(set(range(count)) - set(test))
        train, validation = _deal(rest, seed, (1 - val, val), labels, groups)
        splits.append(Split(train, validation, test))
    return splits


def keep_apart(given: Split, groups: Sequence[Hashable]) -> Split:
    """A user's split, with each group that it has in several parts left in the last of them alone."""
    last = {groups[index]: part for part, indices in enumerate(given) for index in indices}
    return Split(*([index for index in indices if last[groups[index]] == part] for part, indices in enumerate(given)))


def complete(given: Split, seed: int, *, labels: Keys = None, groups: Keys = None) -> Split:
    """Three parts from a user's split. A lone held-out part is the test, and a fifth of the training part validates."""
    given = given if groups is None else keep_apart(given, groups)
    if all(given):
        return given
    train, val = _deal(given.train, seed, (8, 2), labels, groups)
    return Split(train, val, given.val or given.test)


def _deal(
    items: Sequence[int],
    seed: int,
    ratios: Sequence[float],
    labels: Keys,
    groups: Keys,
    folds: bool = False,
) -> list[list[int]]:
    """Hand each group, in random order, to the part that is furthest short of its share."""
    if min(ratios) < 0 or ratios[0] <= 0:
        raise ValueError(f"The training share must be positive and no share negative, but they are {tuple(ratios)}.")
    members = defaultdict(list)
    for item in items:
        members[item if groups is None else groups[item]].append(item)
    wanted = [part for part, ratio in enumerate(ratios) if ratio > 0]
    needed = (4 if len(ratios) == 2 else len(ratios)) if folds else len(wanted)
    if len(members) < needed:
        unit = "images" if groups is None else "groups of images"
        raise ValueError(f"Too few {unit}: this split needs {needed}, and there are {len(members)}.")

    units = list(members.values())
    random.Random(seed).shuffle(units)
    by_label = defaultdict(list)
    for group in units:
        by_label[None if labels is None else labels[group[0]]].append(group)

    shares = [ratio / sum(ratios) for ratio in ratios]
    parts: list[list[int]] = [[] for _ in ratios]
    left, dealt = len(units), 0
    room = [len(units) - 2 if folds else len(units)] * len(ratios)  # a fold leaves a group each to train and validate
    for label_units in sorted(by_label.values(), key=len):  # rare classes first, while every part has room
        size, held = sum(map(len, label_units)), [0] * len(ratios)
        dealt += size
        for group in label_units:
            empty = [part for part in wanted if not parts[part]]
            if left == len(empty):
                choices = empty
            elif not folds and not held[0]:
                choices = [0]
            else:
                # Fill each part's whole share of this class first; the totals then settle the rounding.
                choices = [p for p in wanted if held[p] + 1 <= shares[p] * size + 1e-9]
                choices = choices or [p for p in wanted if held[p] < shares[p] * size]
            choices = [p for p in choices if room[p]] or [p for p in wanted if room[p]]
            part = max(choices, key=lambda p: shares[p] * dealt - len(parts[p]))
            parts[part] += group
            held[part] += len(group)
            room[part] -= 1
            left -= 1
    return [sorted(part) for part in parts]
