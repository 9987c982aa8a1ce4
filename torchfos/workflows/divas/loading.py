"""Reading, joining and preprocessing the blocks of a study, with a record of what is dropped."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_count, format_list
from torchfos.config.divas import DivasConfig
from torchfos.io.tables.sheets import open_sheet
from torchfos.io.tables.table import Table, read_table
from torchfos.results.divas_result import describe_dropped
from torchfos.workflows.divas.block_sources import BlockData, BlockSource, open_source
from torchfos.workflows.divas.preprocessing import (
    drop_traits,
    find_invalid_subjects,
    find_repeated_traits,
    preprocess_sample,
)
from torchfos.workflows.divas.subject_matching import (
    check_orientation,
    check_unique_ids,
    find_common_ids,
    split_families,
)
from torchfos.workflows.divas.variables import (
    find_incomplete_subjects,
    read_covariates,
    read_outcomes,
)
lazy from torchfos.workflows.divas.run_blocks import RunReader

MIN_SAMPLE_SIZE = 10

type DroppedRows = list[tuple[str, str, str, str]]  # kind, block, name, reason


@dataclass(frozen=True)
class Sample:
    """The preprocessed blocks of one set of subjects, and their covariates."""

    ids: list[str]
    covariates: pd.DataFrame | None
    blocks: dict[str, BlockData]


@dataclass(frozen=True)
class StudyData:
    """The input of a DIVAS study.

    Attributes
    ----------
    discovery, validation : the subjects to fit, and their relatives if families are split
    original_trait_counts : of each block that was replaced by its principal components
    labels, outcomes : the discovery subjects' values of `color_by` and of each outcome
    dropped : one row for each subject or trait: `kind`, `block`, `name` and `reason`
    notes : a summary of what was dropped and imputed
    """

    discovery: Sample
    validation: Sample | None
    original_trait_counts: dict[str, int]
    labels: list[str] | None
    outcomes: dict[str, list[Any]]
    dropped: pd.DataFrame
    notes: list[str]


def describe_divas_study(config: DivasConfig) -> list[str]:
    """Validate the files of `config` without fitting, and return the lines of a summary."""
    data = load_study_data(config)
    counts = [f"{name} {len(block.traits):,}" for name, block in data.discovery.blocks.items()]
    lines = [f"subjects: {len(data.discovery.ids):,}", f"traits: {', '.join(counts)}"]
    return lines + [f"note: {note}" for note in data.notes]


def load_study_data(config: DivasConfig) -> StudyData:
    """Read, validate and preprocess all files of `config`."""
    table = read_table(config.subjects, config.id) if config.subjects else None
    run_cache: dict[Path, RunReader] = {}
    sources = _open_sources(config, table, run_cache)
    sample_ids, dropped_rows = _select_subjects(config, sources, table)
    blocks = _read_blocks(sources, [subject for ids in sample_ids for subject in ids])
    sample_ids = _drop_invalid_subjects(config, blocks, sample_ids, dropped_rows)
    samples = [
        Sample(ids, read_covariates(config, table, ids) if table else None, {})
        for ids in sample_ids
    ]
    labels, outcomes = None, read_outcomes(config, table, sample_ids[0]) if table else {}
    if table and config.color_by:
        label_by_id = dict(zip(table.ids, table.get_text(config.color_by), strict=True))
        labels = [label_by_id[name] or "missing" for name in sample_ids[0]]

    sample_rows = [slice(len(sample_ids[0])), slice(len(sample_ids[0]), None)][: len(sample_ids)]
    repeats = find_repeated_traits(
        {name: x for name, x in blocks.items() if config.blocks[name].table}
    )
    errors, original_trait_counts, imputation_notes = ErrorCollector(), {}, []
    for name, settings in config.blocks.items():
        with errors.collect_errors():
            block = drop_traits(
                blocks.pop(name), sample_rows, settings, sources[name].path, repeats.get(name, {})
            )
            dropped_rows += [("trait", name, *pair) for pair in block.dropped]
            if missing_count := int(np.isnan(block.values).sum()):
                imputation_notes.append(
                    f"{name}: {format_count(missing_count, 'missing value')} imputed"
                )
            if settings.pca:
                original_trait_counts[name] = len(block.traits)
            for sample, rows in zip(samples, sample_rows, strict=True):
                sample.blocks[name] = preprocess_sample(block, rows, settings)
    errors.raise_if_any()

    dropped = pd.DataFrame(dropped_rows, columns=["kind", "block", "name", "reason"])
    notes = describe_dropped(dropped)
    if config.families and len(samples) == 1:
        notes.append(f"no validation: fewer than {MIN_SAMPLE_SIZE} families have a second member")
    notes += [note for run in run_cache.values() for note in run.notes] + imputation_notes
    validation = samples[1] if len(samples) > 1 else None
    return StudyData(
        samples[0], validation, original_trait_counts, labels, outcomes, dropped, notes
    )


def _read_blocks(sources: dict[str, BlockSource], ids: list[str]) -> dict[str, BlockData]:
    blocks, errors = {}, ErrorCollector()
    for name, source in sources.items():
        with errors.collect_errors():
            blocks[name] = source.read_subjects(ids)
    errors.raise_if_any()
    return blocks


def _drop_invalid_subjects(
    config: DivasConfig,
    blocks: dict[str, BlockData],
    sample_ids: list[list[str]],
    dropped: DroppedRows,
) -> list[list[str]]:
    """Remove from `blocks` the subjects who are invalid in any, and record them in `dropped`.

    Returns the remaining `sample_ids`.
    """
    ids, invalid_ids = [subject for ids in sample_ids for subject in ids], set()
    for name, block in blocks.items():
        reasons = find_invalid_subjects(block, config.blocks[name])
        dropped += [("subject", name, ids[row], reasons[row]) for row in reasons.nonzero()[0]]
        invalid_ids |= {ids[row] for row in reasons.nonzero()[0]}
    if not invalid_ids:
        return sample_ids
    discovery, *validation = ([s for s in sample if s not in invalid_ids] for sample in sample_ids)
    if len(discovery) < MIN_SAMPLE_SIZE:
        raise InputError(
            f"only {format_count(len(discovery), 'subject')} can be used, and DIVAS needs "
            f"{MIN_SAMPLE_SIZE}; the others have too many missing values (`max_subject_missing`)"
        )
    sample_ids = [discovery, *(sample for sample in validation if len(sample) >= MIN_SAMPLE_SIZE)]
    is_kept = np.isin(ids, np.concatenate(sample_ids))
    blocks |= {name: replace(block, values=block.values[is_kept]) for name, block in blocks.items()}
    return sample_ids


def _open_sources(
    config: DivasConfig, table: Table | None, run_cache: dict[Path, RunReader]
) -> dict[str, BlockSource]:
    sources, errors = {}, ErrorCollector()
    for name, settings in config.blocks.items():
        with errors.collect_errors():
            sources[name] = open_source(name, settings, config.id, run_cache)
    # The errors of a transposed table do not show their cause, so check the orientation first.
    headers = {source.path: (source.ids, source.columns) for source in sources.values()}
    for name, settings in config.blocks.items():
        if settings.table and name not in sources:
            with suppress(InputError):
                sheet = open_sheet(settings.table, None)
                row_names = [cells[sheet.id_index] for _, cells in sheet.iterate_rows()]
                headers[settings.table] = (row_names, sheet.header[1:])
    check_orientation(headers | ({table.path: (table.ids, ())} if table else {}))
    errors.raise_if_any()
    return sources


def _select_subjects(
    config: DivasConfig, sources: dict[str, BlockSource], table: Table | None
) -> tuple[list[list[str]], DroppedRows]:
    """Return the ids of the discovery and of any validation sample, and the dropped subjects."""
    ids_by_file = {source.path: source.ids for source in sources.values()}
    if table:
        check_unique_ids(table.path, table.ids)
        ids_by_file[table.path] = table.ids
    ids = find_common_ids(ids_by_file)

    all_ids = dict.fromkeys(subject for file_ids in ids_by_file.values() for subject in file_ids)
    unlisted_ids = all_ids.keys() - table.ids if table else set()
    listed_ids = [subject for subject in all_ids if subject not in unlisted_ids]
    dropped = [("subject", "", s, "not in subjects") for s in all_ids if s in unlisted_ids]
    incomplete_subjects = find_incomplete_subjects(config, table) if table else {}
    dropped += [("subject", "", subject, reason) for subject, reason in incomplete_subjects.items()]
    ids = [subject for subject in ids if subject not in incomplete_subjects]
    for name, source in sources.items():
        reasons = dict.fromkeys(all_ids.keys() - source.ids, "not in this block")
        reasons |= source.exclusion_reasons
        dropped += [("subject", name, s, reasons[s]) for s in listed_ids if s in reasons]
        ids = [subject for subject in ids if subject not in reasons]

    sample_ids = [ids]
    if table and config.families:
        discovery, validation = split_families(ids, table, config.families, config.seed)
        sample_ids = [discovery, validation] if len(validation) >= MIN_SAMPLE_SIZE else [discovery]
        unused_ids = set(ids).difference(*sample_ids)
        dropped += [("subject", "", s, "a relative was selected") for s in ids if s in unused_ids]
    if len(sample_ids[0]) < MIN_SAMPLE_SIZE:
        raise InputError(
            f"only {format_count(len(sample_ids[0]), 'subject')} can be used, and DIVAS needs "
            f"{MIN_SAMPLE_SIZE} unrelated ones with all covariates, and data in all of "
            f"{format_list(ids_by_file)}"
        )
    return sample_ids, dropped
