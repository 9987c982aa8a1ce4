"""The join of the blocks by id, and the split of families into discovery and validation."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import permutations
from pathlib import Path

import numpy as np

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_count, format_list, normalize_id
from torchfos.io.tables.table import Table


def check_unique_ids(path: Path, ids: Sequence[str]) -> None:
    """Raise if the `ids` of the file at `path` have duplicates."""
    if duplicates := [name for name, count in Counter(ids).items() if count > 1]:
        count_text = format_count(len(duplicates), "duplicate id")
        raise InputError(f"{path}: has {count_text}: {format_list(duplicates)}")


def check_orientation(headers: Mapping[Path, tuple[Sequence[str], Sequence[str]]]) -> None:
    """Raise if a table has subjects as columns; `headers` has each file's row and column names."""
    advice = "It needs one row per subject and one column per trait."
    for path, (rows, columns) in headers.items():
        other_headers = {key: names for key, names in headers.items() if key != path}
        if any(_has_majority_overlap(rows, ids) for ids, _ in other_headers.values()):
            continue
        for other_path, (ids, _) in other_headers.items():
            if _has_majority_overlap(columns, ids):
                raise InputError(
                    f"{path}: the table is transposed: its columns ({format_list(columns, 3)}) are "
                    f"the ids of {other_path}. {advice}"
                )
        if any(_has_majority_overlap(columns, names) for _, names in other_headers.values()):
            raise InputError(
                f"{path}: its ids ({format_list(rows, 3)}) do not match those of the other blocks, "
                f"but its columns ({format_list(columns, 3)}) do. If those are subjects, the "
                f"tables are transposed. {advice}"
            )


def find_common_ids(ids_by_file: Mapping[Path, Sequence[str]]) -> list[str]:
    """Return the ids that every file has, in the order of the first file.

    Files may lack subjects. Raise if two spell an id differently, or if most of their ids differ.
    """
    id_sets = {path: set(ids) for path, ids in ids_by_file.items()}
    errors, reported_paths = ErrorCollector(), set[Path]()
    for (reference_path, reference_ids), (path, ids) in permutations(id_sets.items(), 2):
        if reported_paths & {reference_path, path}:
            continue
        spellings = {_build_id_key(name): name for name in reference_ids - ids}
        mismatches = [
            f"'{name}' for '{spellings[_build_id_key(name)]}'"
            for name in sorted(ids - reference_ids)
            if _build_id_key(name) in spellings
        ]
        if mismatches:
            errors.append(
                f"{path}: spells {format_count(len(mismatches), 'id')} differently from "
                f"{reference_path}: {format_list(mismatches, 4)}. Ids must match exactly."
            )
        elif not _has_majority_overlap(reference_ids, ids):
            errors.append(
                f"{path}: only {len(reference_ids & ids)} of its {len(ids)} ids match those of "
                f"{reference_path}. It has {format_list(sorted(ids - reference_ids), 4)}; the "
                f"other has {format_list(sorted(reference_ids - ids), 4)}."
            )
        else:
            continue
        reported_paths.add(path)
    errors.raise_if_any()
    common_ids = set.intersection(*id_sets.values())
    return [name for name in next(iter(ids_by_file.values())) if name in common_ids]


def split_families(
    ids: Sequence[str], table: Table, column: str, seed: int
) -> tuple[list[str], list[str]]:
    """Return one random member of each family for discovery, and any second for validation."""
    family_by_id = dict(zip(table.ids, table.get_text(column), strict=True))
    if unassigned_ids := [name for name in ids if family_by_id[name] is None]:
        raise InputError(
            f"{table.path}: column '{column}' has no family for {format_list(unassigned_ids)}; "
            "give each subject without relatives a unique value"
        )
    members: dict[str, list[str]] = {}
    # Sorting first makes the split independent of the order of the files' rows.
    for name in np.random.default_rng(seed).permutation(sorted(ids)).tolist():
        members.setdefault(str(family_by_id[name]).casefold(), []).append(name)
    indices = {name: index for family in members.values() for index, name in enumerate(family)}
    return [name for name in ids if indices[name] == 0], [
        name for name in ids if indices[name] == 1
    ]


def _build_id_key(name: str) -> tuple[str, ...]:
    """Return a key that is equal for `sub-007` and `7.0`, but not for `1-11` and `11-1`."""
    name = name.removesuffix(".0")
    return normalize_id(name), *(digits.lstrip("0") for digits in re.findall(r"\d+", name))


def _has_majority_overlap(first: Collection[str], second: Collection[str]) -> bool:
    """Return whether at least half of the smaller collection of names is in the larger."""
    return 2 * len(set(first).intersection(second)) >= max(1, min(len(first), len(second)))
