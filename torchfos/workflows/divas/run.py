"""`run_divas`: load a study, fit it, and write its run directory."""

import logging

from torchfos.base.devices import choose_working_device
from torchfos.base.errors import ErrorCollector
from torchfos.base.units import get_unit
from torchfos.config.divas import DivasConfig
from torchfos.config.loader import StudySource, load_config, read_config_content
from torchfos.divas.estimator import DIVAS
from torchfos.divas.permutation import MIN_PERMUTATIONS
from torchfos.execution.resources import use_execution_context
from torchfos.report.divas.narrative import describe_findings
from torchfos.report.divas.page import write_divas_report
from torchfos.store.divas import write_divas_result
from torchfos.store.layout import REPORT_FILE, STUDY_FILE
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.divas.loading import Sample, StudyData, load_study_data
from torchfos.workflows.divas.result_tables import build_result
from torchfos.workflows.run_inputs import find_output_errors

logger = logging.getLogger(__name__)


def run_divas(study: StudySource | DivasConfig) -> DIVAS:
    """Run `study`, a path or a dict, and return its fit of the discovery subjects."""
    config = load_config(study, DivasConfig)
    ErrorCollector(find_output_errors(config, config.output, "divas")).raise_if_any()
    with use_execution_context():
        data = load_study_data(config)
        config = config.model_copy(update={"units": _read_run_units(config) | config.units})
        for note in data.notes:
            logger.warning("%s", note)
        device = choose_working_device(config.device)
        with RunDirectory.create(config.output, "divas").acquire_lock() as run_directory:
            divas = _fit_sample(config, data, data.discovery)
            validation = (
                _fit_sample(config, data, data.validation, divas) if data.validation else None
            )
            result = build_result(config, data, divas, validation)
            with run_directory.commit_results("divas") as staging_directory:
                write_divas_result(staging_directory, result, str(device))
            # A separate commit preserves the results if rendering fails.
            with run_directory.commit_results("divas", keep_existing=True) as staging_directory:
                write_divas_report(staging_directory, result)
    for line in [*describe_findings(result), f"report: {config.output.resolve() / REPORT_FILE}"]:
        logger.info("%s", line)
    return divas


def _read_run_units(config: DivasConfig) -> dict[str, str]:
    """Return the unit of each block of a run, from the study that the run stores."""
    units = {}
    for name, block in config.blocks.items():
        if block.run:
            study = read_config_content(
                RunDirectory.open(block.run, "run").get_result_path(STUDY_FILE)
            )
            units[name] = get_unit(study.get("units", {}), block.field or name)
    return units


def _fit_sample(
    config: DivasConfig, data: StudyData, sample: Sample, reference: DIVAS | None = None
) -> DIVAS:
    """Fit `sample`. With a `reference` fit, the same blocks are standardized as in it."""
    # A surface is never standardized, as its loadings are reported in the data's unit.
    standardize = {
        name: bool(block.standardize)
        for name, block in config.blocks.items()
        if block.run or (block.standardize is not None and not block.pca)
    }
    divas = DIVAS(
        center=config.center,
        center_subjects=config.center_subjects,
        xi=config.xi,
        n_bootstrap=config.bootstraps,
        n_permutations=max(MIN_PERMUTATIONS, config.permutations),
        standardize=reference.standardized_ if reference else standardize,
        robust=config.robust,
        noise={name: block.noise for name, block in config.blocks.items() if block.noise},
        smooth=[name for name, block in config.blocks.items() if block.smooth],
        random_state=config.seed,
        device=config.device,
    )
    blocks = {name: block.values for name, block in sample.blocks.items()}
    return divas.fit(
        blocks,
        data.original_trait_counts,
        covariates=sample.covariates,
        continuous=config.continuous,
        ids=sample.ids,
    )
