"""The `fit` command: from a study to a validated model and its run directory."""

from torchfos.base.devices import choose_working_device
from torchfos.config.study import StudyConfig
from torchfos.estimators.analysis import analyze_blocks
from torchfos.execution.resources import use_execution_context
from torchfos.workflows.blocks import build_blocks, build_classifier_options, build_design
from torchfos.workflows.check import CheckedStudy, check_study
from torchfos.workflows.fit_result import build_fit_result, build_model
from torchfos.workflows.model import Model
from torchfos.workflows.prepare import prepare_analysis
from torchfos.workflows.publish import publish_fit
from torchfos.workflows.study_summary import summarize_study


def fit_study(config: StudyConfig, *, new_template: bool = False) -> Model:
    """Read a study's files and fit it, on this machine."""
    with use_execution_context():
        return fit_model(check_study(config, "fit"), new_template=new_template)


def fit_model(study: CheckedStudy, *, new_template: bool = False) -> Model:
    """Register, validate and fit, and write the run directory if there is one."""
    with prepare_analysis(study, new_template=new_template) as data:
        registered, settings = data.registered, data.settings
        blocks = build_blocks(registered, settings)
        analysis = analyze_blocks(
            blocks,
            data.outcome,
            build_design(registered.metadata),
            build_classifier_options(settings.model, list(blocks)),
            settings.build_validation_options(),
            registered.shapes.sizes if registered.shapes else None,
            choose_working_device(settings.device),
        )
        model = build_model(study, data, blocks, analysis)
        if data.run:
            summary = summarize_study(study, data.run, registered, data.rows)
            result = build_fit_result(summary, registered, analysis, model)
            publish_fit(data.run, study, registered, analysis, model, result)
    return model
