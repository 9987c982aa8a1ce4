"""A fitted model of surfaces and maps."""

from typing import Any

import numpy as np
import torch
lazy import pyvista as pv

from torchfos.base.errors import InputError
from torchfos.cohort.cohort import Cohort
from torchfos.io.files import FilePath
from torchfos.mesh.surface import Surface
from torchfos.store.layout import MODEL_FILE
from torchfos.store.model import ModelParameters
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.blocks import SHAPE, SIZE, SIZE_BLOCKS
from torchfos.workflows.compatibility import build_design_matrix, summarize_subjects
from torchfos.workflows.features import extract_features
from torchfos.workflows.model_privacy import remove_subject_data
lazy from torchfos.report.fit_overlays import build_fit_scene
lazy from torchfos.report.rendering.interactive_viewer import InteractivePlot, plot_scene
lazy from torchfos.results.explanation import Explanation
lazy from torchfos.results.surface_maps import (
    TRAJECTORY_EXTENT_SD,
    BlockTrajectory,
    OrientedSurface,
)
lazy from torchfos.stats.metrics import classify_scores
lazy from torchfos.store.results import deserialize_metrics
lazy from torchfos.workflows.evaluate import evaluate_model
lazy from torchfos.workflows.explain import explain_subjects
lazy from torchfos.workflows.outcome import decode_values


class Model(ModelParameters):
    """What `fit` returns and `load` reads.

    Attributes
    ----------
    template : Surface
        The mesh that directions and maps lie on.
    classes : list
        The labels, in the order of the columns of `predict_proba`; empty for a target. Two are
        `negative` and `positive`, which are otherwise None.
    target : str or None
        The name of a continuous outcome.
    metrics : dict
        The content of `metrics.json`; `auc` is the mean over the outer folds.
    settings : Settings
    space : ShapeSpace, or None for maps alone
    classifier : DecisionFunction
    baselines : dict
        Typical values in the training cohort, against which new subjects' plausibility is checked.
    steps : dict of tensors
        The change of the momenta (under `shape`), log size and each map in one `trajectory` step.
        `axis_steps` has them for each discriminant axis.
    references : dict of BlockReference
        For `explain`: each block's resampled mean, and the training subjects' typical distance.
    schedule : VisitSchedule, or None without `time`
    dilation : (s, 3) tensor, or None
        With `time` and shape, the momenta that restore the change of size in `shape_slope`.
    training_hashes : tuple of str
        Of the training subjects' data, by which `evaluate` recognizes them.
    has_subject_template : bool
        Whether `template` is one subject's surface, in which case `save` raises.
    """

    def __repr__(self) -> str:
        metrics = self.metrics
        accuracy = f"MAE {metrics['mae']:.3g}" if self.target else f"AUC {metrics['auc']:.3f}"
        return f"<Model: {self.definition}; {', '.join(self.classifier.blocks)}; {accuracy}>"

    @property
    def parts(self) -> dict[str, int]:
        """The vertex count of each part of the template, in order."""
        return self.template.parts

    def decision_function(self, cohort: Cohort) -> np.ndarray:
        """Return the (m,) scores of a cohort; one above 0 predicts the positive class.

        More than two classes give (m, classes) scores, and a target gives its predictions.
        Each subject is aligned and registered on its own, so no other affects its score.
        """
        return extract_features(self, cohort).compute_scores(self)

    def explain(self, cohort: Cohort) -> Explanation:
        """Split each subject's score by block and by vertex, and rate how atypical it is.

        The parts sum to `decision_function(cohort)`, with the intercept and the covariates' parts.
        FQDA's score is quadratic, so its parts are Shapley values, which depend on one another.
        """
        return explain_subjects(self, extract_features(self, cohort))

    def list_subject_ids(self, cohort: Cohort) -> list[str]:
        """Return the id of each row of scores: a scan or, if the fit had `time`, a person."""
        return summarize_subjects(self, cohort).ids

    def predict(self, cohort: Cohort) -> np.ndarray:
        """Return the (m,) predicted labels, or the predicted values of a target.

        A label is the most probable one if all classes are equally frequent, unless the fit set
        `model.sensitivity` or `model.specificity`.
        """
        scores = self.decision_function(cohort)
        return scores if self.target else self.classify_scores(scores)

    def classify_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the class that each subject's scores predict."""
        return decode_values(self.definition, classify_scores(scores))

    def predict_proba(self, cohort: Cohort) -> np.ndarray:
        """Return the (m, classes) probabilities, calibrated on the fit's out-of-fold scores.

        They assume the class frequencies of the training cohort. Divided by those, they are
        highest for the class of `predict`.
        """
        if self.target:
            raise InputError(f"the model predicts {self.target}, so it has no probabilities")
        if not (calibration := self.classifier.calibration):
            raise InputError("this FQDA model of format 1 has no probabilities; fit it again")
        return calibration.compute_probabilities(self.decision_function(cohort))

    def compute_adjusted_residuals(self, cohort: Cohort) -> np.ndarray:
        """Return the (m,) predicted minus true target, without the bias that shrinkage causes.

        For age, this is the corrected brain-age gap. It has no trend in the true target or in the
        covariates. As it uses the true values, it does not measure accuracy.
        """
        subjects, calibration = summarize_subjects(self, cohort), self.classifier.calibration
        if not (self.target and calibration) or subjects.target is None:
            raise InputError("residuals need a model of a target, and a cohort with `target=`")
        return calibration.compute_adjusted_residuals(
            self.decision_function(cohort), subjects.target, build_design_matrix(self, subjects)
        )

    def evaluate(self, cohort: Cohort, scores: np.ndarray | None = None) -> dict[str, Any]:
        """Return the AUC or MAE, and other metrics, on the subjects that have the model's outcome.

        Subjects that the model was fitted to, and their groups, are excluded and counted under
        `fitted`. If the others lack a class, the result is that of the fitted subjects' out-of-fold
        scores. Pass the cohort's `scores`, if you have them, to avoid registering again.
        """
        return evaluate_model(
            self, cohort, lambda: self.decision_function(cohort) if scores is None else scores
        )

    def directions(self, axis: int = 0) -> dict[str, torch.Tensor]:
        """Return the (s, 3) velocity under `shape`, and each map's (s,) change, in one step.

        These are the discriminant directions at the template's vertices, in the data's own units.
        K > 2 classes have K - 1 axes, of which `axis` 0 separates them best.
        """
        directions = dict(self._get_steps(axis))
        for shape, size in SIZE_BLOCKS.items():
            if self.space and shape in directions:
                directions[shape] = self.space.operator.apply(directions[shape].float()[None])[0]
            if size in directions:
                radial = self.template.vertices - self.template.vertices.mean(0)
                directions[shape] += (directions.pop(size) * radial).float()
        return directions

    def trajectory(
        self, shape: float = 0.0, maps: float = 0.0, *, axis: int = 0, target: float | None = None
    ) -> tuple[Surface, dict[str, torch.Tensor]]:
        """Return the surface and its (s,) maps, some steps from the mean along the directions.

        A step is one standard deviation, over the cohort, of the score's part that comes from
        `shape`, with size, or from the `maps`. Positive steps lead to the positive class, or to a
        higher target. `target` instead takes as many steps of both as give that prediction.
        """
        blocks, surface, steps = self.classifier.blocks, self.template, self._get_steps(axis)
        if target is not None:
            if shape or maps or not (self.target and self.target_step):
                raise InputError(
                    "`target` needs a model of a target, and neither `shape` nor `maps`"
                )
            shape = maps = (
                target - float(self.classifier.score_function.constant)
            ) / self.target_step
        if space := self.space:
            vertices = space.deform_template(blocks[SHAPE].mean + shape * steps[SHAPE]).vertices
            if SIZE in steps:
                vertices += (vertices - vertices.mean(0)) * float((shape * steps[SIZE]).expm1())
            surface = surface.with_vertices(vertices)
        names = [name for name, block in blocks.items() if block.kind == "map"]
        return surface, {name: blocks[name].mean + maps * steps[name] for name in names}

    @property
    def target_step(self) -> float | None:
        """The change of a predicted target in one step of both shape and maps."""
        if not self.target:
            return None
        blocks = self.classifier.blocks.items()
        projection = sum(float((block.coef[0] * self.steps[name]).sum()) for name, block in blocks)
        return projection * float(self.classifier.score_function.linear)

    def _get_steps(self, axis: int) -> dict[str, torch.Tensor]:
        if axis not in range(count := len(self.axis_steps)):
            raise InputError(f"axis: must be an integer from 0 to {count - 1}, not {axis!r}")
        return self.axis_steps[axis]

    def compute_block_trajectories(
        self, axis: int = 0
    ) -> tuple[OrientedSurface, dict[str, BlockTrajectory]]:
        """Return the mean surface, and each block's direction on it."""
        trajectories = {}
        for name, direction in self.directions(axis).items():
            if name == SHAPE:
                extents = -TRAJECTORY_EXTENT_SD, TRAJECTORY_EXTENT_SD
                endpoints = np.stack(
                    [self.trajectory(steps, axis=axis)[0].vertices for steps in extents]
                )
                velocity = direction.float().numpy(force=True)
                trajectories[name] = BlockTrajectory(direction=velocity, endpoints=endpoints)
            elif self.classifier.blocks[name].kind == "shape":
                trajectories[name] = BlockTrajectory(direction=direction.numpy(force=True))
            else:
                block = self.classifier.blocks[name]
                is_used = (block.coef != 0).any(0)
                is_used |= ~is_used.any()  # A map that only covariates explain has weights of 0.
                change, mean = (
                    field.where(is_used, torch.nan).float().numpy()
                    for field in (direction, block.mean)
                )
                trajectories[name] = BlockTrajectory(direction=change, mean=mean)
        return OrientedSurface.from_surface(self.trajectory()[0]), trajectories

    def plot(self, axis: int = 0) -> InteractivePlot:
        """Return the report's rotatable surface, with sliders along the directions.

        A notebook shows the result; its `save` writes one HTML file.
        """
        scene = build_fit_scene(
            *self.compute_block_trajectories(axis),
            deserialize_metrics(self.metrics),
            self.settings.units,
        )
        return plot_scene(scene, str(self.definition))

    def to_pyvista(self, shape: float = 0.0, maps: float = 0.0, *, axis: int = 0) -> pv.PolyData:
        """Return `trajectory(shape, maps)` as a mesh, with each map and each `NAME direction`."""
        surface, fields = self.trajectory(shape, maps, axis=axis)
        # Copies, as editing the mesh must not edit the model.
        mesh = pv.PolyData.from_regular_faces(
            surface.vertices.numpy(), surface.faces.numpy()
        ).copy()
        fields |= {f"{name} direction": field for name, field in self.directions(axis).items()}
        for name, field in fields.items():
            mesh.point_data[name] = field.numpy(force=True).copy()
        return mesh

    def save(self, path: FilePath) -> None:
        """Write the model into a new or empty directory, or over a saved model.

        It scores equally, but its mean maps are uniform and its covariates' levels are hashed.
        """
        model = remove_subject_data(self)
        (directory := RunDirectory.create(path, "model")).upgrade_marker()
        model.write_file(directory.path / MODEL_FILE)


def load(path: FilePath, *, device: str = "auto", backend: str = "auto") -> Model:
    """Read a saved model, or the model of a run directory, to run on `device` with `backend`."""
    model_path = RunDirectory.open(path, "model", "run").get_result_path(MODEL_FILE)
    if not model_path.exists():
        raise InputError(f"{path}: has no model yet; run `torchfos fit`")
    return Model.read_file(model_path, device=device, backend=backend)
