"""Selection of the classes or the target of a fit, and of the subjects that have one."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list, suggest_name

MAX_CLASS_COUNT = 20

_BOOLEAN_KEYS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class OutcomeDefinition:
    """What a model predicts: classes, each with the labels that are its `members`, or a `target`.

    Two classes are in the order negative, positive. Labels are plain Python values.
    """

    members: tuple[tuple[Any, ...], ...] = ()
    target: str | None = None

    @property
    def classes(self) -> list[Any]:
        """Each class's label; a pooled class has its members' labels, joined by `+`."""
        return [
            labels[0] if len(labels) == 1 else "+".join(map(str, labels)) for labels in self.members
        ]

    def __str__(self) -> str:
        names = list(map(str, self.classes))
        return self.target or (
            " against ".join(names[::-1]) if len(names) == 2 else ", ".join(names)
        )

    def match_subjects(self, column: np.ndarray) -> LabeledSubjects:
        """Find the subjects with a value in the (n,) labels or target; a class may be empty."""
        if self.target:
            rows = np.flatnonzero(np.isfinite(column))
            return LabeledSubjects(self, rows, column[rows])
        indices_by_key = {
            normalize_label(label): index
            for index, labels in enumerate(self.members)
            for label in (self.classes[index], *labels)
        }
        keys = ["" if label is None else normalize_label(label) for label in column.tolist()]
        indices = np.array([indices_by_key.get(key, -1) for key in keys], int)
        rows = np.flatnonzero(indices >= 0)
        return LabeledSubjects(self, rows, indices[rows])


@dataclass(frozen=True)
class LabeledSubjects:
    """The (m,) ascending `rows` of a cohort, and their `values`: class indices, or the target."""

    definition: OutcomeDefinition
    rows: np.ndarray
    values: np.ndarray

    def describe_other_labels(self, labels: np.ndarray | None) -> list[str]:
        """Return a note if some of the cohort's (n,) `labels`, such as typos, are in no class."""
        others = [] if labels is None else np.delete(labels, self.rows).tolist()
        counts = Counter(label for label in others if label is not None).most_common()
        listed = format_list([f"{label} ({count})" for label, count in counts])
        return [f"labels that are in no class, and so omitted: {listed}"] if counts else []


def choose_target(values: np.ndarray, name: str, location: str = "target") -> LabeledSubjects:
    """Select the subjects with one of the (n,) `values`; `location` prefixes error messages."""
    labeled = OutcomeDefinition(target=name).match_subjects(values)
    match np.unique(labeled.values).tolist():
        case []:
            raise InputError(f"{location}: has no values; a fit needs a target that varies")
        case [value]:
            raise InputError(f"{location}: is {value:g} for all subjects; a target must vary")
        case [low, high]:
            raise InputError(
                f"{location}: has only the values {low:g} and {high:g}, which are two classes; "
                "give it as `label` (in Python, `labels=`)"
            )
    return labeled


def choose_classes(
    labels: np.ndarray | None,
    positive: Any = None,
    negative: Any = None,
    classes: Sequence[Any] | None = None,
    location: str = "labels",
) -> LabeledSubjects:
    """Select the classes of (n,) `labels`; `location` prefixes error messages.

    `positive`, `negative` and each of `classes` is a label, or a list of labels to pool. Without
    them, more than two labels are all classes, in sorted order.
    """
    if labels is None:
        raise InputError(
            "there are no labels; a fit needs `label` or `target` in the study, or `labels=` or "
            "`target=`"
        )
    counts = Counter(label for label in labels.tolist() if label is not None)
    labels_by_key = {normalize_label(label): label for label in counts}
    classes_text = format_list([f"{label} ({count})" for label, count in counts.most_common()])
    if len(counts) < 2:
        description = f"only one class, {classes_text}" if counts else "no labels"
        raise InputError(f"{location}: has {description}; a fit needs two classes")

    def find_members(role: str, names: Any) -> tuple[Any, ...]:
        keys = {normalize_label(name): name for name in np.ravel(np.array(names, object))}
        if not keys:
            raise InputError(f"{location}: the {role}class is an empty list")
        for name in (name for key, name in keys.items() if key not in labels_by_key):
            hint = suggest_name(str(name), map(str, counts))
            raise InputError(
                f"{location}: no subject has the {role}class '{name}'{hint}; "
                f"the classes are {classes_text}"
            )
        return tuple(labels_by_key[key] for key in keys)

    if classes is not None:
        if positive is not None or negative is not None:
            raise InputError(f"{location}: give `classes`, or `positive` and `negative`, not both")
        if isinstance(classes, str) or len(members := [find_members("", c) for c in classes]) < 2:
            raise InputError(f"{location}: `classes` must list two or more of {classes_text}")
    elif positive is None and negative is None and len(counts) > 2:
        order = sorted(counts, key=lambda label: (isinstance(label, str), label))
        members = [(label,) for label in order]
    else:
        negatives = () if negative is None else find_members("negative ", negative)
        if positive is not None:
            positives = find_members("positive ", positive)
        elif labels_by_key.keys() == {"0", "1"}:
            positives = (labels_by_key["0" if labels_by_key["1"] in negatives else "1"],)
        else:
            raise InputError(
                f"{location}: say which class is `positive`; the classes are {classes_text}"
            )
        members = [negatives or tuple(name for name in counts if name not in positives), positives]
        if not negatives and len(members[0]) != 1:
            raise InputError(
                f"{location}: has {len(counts)} classes, {classes_text}; say which is `negative`, "
                f"the one to compare '{format_list(positives)}' with, or omit `positive` to tell "
                "all classes apart"
            )
    if len(members) > MAX_CLASS_COUNT:
        raise InputError(
            f"{location}: has {len(members)} classes, and at most {MAX_CLASS_COUNT} can be fitted; "
            "pool some under `classes`, or give a column of numbers as `target`"
        )
    label, count = Counter(label for labels in members for label in labels).most_common(1)[0]
    if count > 1:
        roles = "`positive` and `negative` are both" if classes is None else "`classes` repeats"
        raise InputError(f"{location}: {roles} '{label}'")
    return OutcomeDefinition(tuple(members)).match_subjects(labels)


def normalize_label(label: Any) -> str:
    """Return a key that equates `AD` and `ad`, or 1, `1`, 1.0 and true, but not 007 and 7."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
    text = text.removesuffix(".0").removesuffix(".")
    return _BOOLEAN_KEYS.get(text, text)


def find_inconsistent_spellings(values: Iterable[Any], ids: list[str], location: str) -> list[str]:
    """Return an error message for each value with several spellings, such as `AD` and `ad`."""
    ids_by_spelling: dict[str, dict[Any, list[str]]] = {}
    for value, subject_id in zip(values, ids, strict=True):
        if value is not None:
            ids_by_spelling.setdefault(normalize_label(value), {}).setdefault(value, []).append(
                subject_id
            )
    return [
        f"{location}: has "
        + " beside ".join(
            f"{value!r} ({format_list(subject_ids, 3)})" for value, subject_ids in spellings.items()
        )
        + "; spell them alike if they are the same, or rename one if they are not"
        for spellings in ids_by_spelling.values()
        if len(spellings) > 1
    ]
