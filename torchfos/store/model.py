"""The parameters of a fitted model, and their file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from torchfos.base.units import SLOPE_SUFFIX
from torchfos.cohort.labels import OutcomeDefinition
from torchfos.cohort.people import VisitSchedule
from torchfos.cohort.plausibility.baselines import Baseline, Baselines
from torchfos.config.settings import Settings
from torchfos.estimators.decision_function import DecisionFunction
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.mesh.surface import Surface
from torchfos.store.atomic import read_arrays, write_arrays
from torchfos.store.decision_function import (
    deserialize_decision_function,
    serialize_decision_function,
)
from torchfos.store.migration import migrate_model
from torchfos.store.run_directory import FORMAT_VERSION
from torchfos.store.shape_space import deserialize_space, serialize_space


@dataclass(frozen=True, eq=False)
class TrainingScores:
    """The training subjects' out-of-fold scores, with a row per subject and test set.

    `subject` indexes `training_hashes`. `is_weighted` is whether the test sets are sites.
    """

    subject: np.ndarray
    test_set: np.ndarray
    score: np.ndarray
    is_weighted: np.ndarray


@dataclass(frozen=True, eq=False)
class BlockReference:
    """A randomly weighted training `mean`, and the `center` and `spread` of the deviations."""

    mean: torch.Tensor
    center: float
    spread: float


@dataclass(frozen=True, eq=False, repr=False)
class ModelParameters:
    """The fields of a `Model`, which documents them."""

    template: Surface
    definition: OutcomeDefinition
    metrics: dict[str, Any]
    settings: Settings
    space: ShapeSpace | None
    classifier: DecisionFunction
    axis_steps: list[dict[str, torch.Tensor]]
    baselines: Baselines = field(default_factory=Baselines, kw_only=True)
    training_scores: TrainingScores | None = field(default=None, kw_only=True)
    references: dict[str, BlockReference] = field(default_factory=dict, kw_only=True)
    schedule: VisitSchedule | None = field(default=None, kw_only=True)
    dilation: torch.Tensor | None = field(default=None, kw_only=True)
    training_hashes: tuple[str, ...] = ()
    has_subject_template: bool = False
    reader_version: int = 2  # 1: FreeSurfer maps were interpolated, and LPS was not converted.

    @property
    def classes(self) -> list[Any]:
        return self.definition.classes

    @property
    def target(self) -> str | None:
        return self.definition.target

    @property
    def positive(self) -> Any:
        return self.classes[1] if len(self.classes) == 2 else None

    @property
    def negative(self) -> Any:
        return self.classes[0] if len(self.classes) == 2 else None

    @property
    def steps(self) -> dict[str, torch.Tensor]:
        return self.axis_steps[0]

    @property
    def map_names(self) -> list[str]:
        """The maps that a subject needs; their slopes are further blocks."""
        names = [name for name, block in self.classifier.blocks.items() if block.kind == "map"]
        slope_names = [name + SLOPE_SUFFIX for name in names] if self.schedule else []
        return [name for name in names if name not in slope_names]

    def write_file(self, path: Path) -> None:
        metadata = {
            "format": FORMAT_VERSION,
            "classes": self.definition.members,
            "target": self.target,
            "parts": self.template.parts,
            "reader_version": self.reader_version,
            "positive": self.positive,
            "negative": self.negative,
            "metrics": self.metrics,
            "baselines": self.baselines,
            "settings": self.settings.model_dump(mode="json"),
            "space": self.space and serialize_space(self.space),
            "training_hashes": self.training_hashes,
            "has_subject_template": self.has_subject_template,
            "schedule": self.schedule and asdict(self.schedule),
        }
        arrays = {
            "about": json.dumps(metadata),
            "vertices": self.template.vertices.numpy(),
            "faces": self.template.faces.numpy(),
        }
        if self.dilation is not None:
            arrays["dilation"] = self.dilation.numpy()
        for index, name in enumerate(self.classifier.blocks):
            if reference := self.references.get(name):
                arrays[f"{index}.reference"] = reference.mean.numpy()
                arrays[f"{index}.deviation"] = np.array([reference.center, reference.spread])
            for axis, steps in enumerate(self.axis_steps):
                arrays[f"{index}.step{axis or ''}"] = steps[name].numpy()
        if self.training_scores:
            arrays |= {f"scores.{key}": value for key, value in vars(self.training_scores).items()}
        write_arrays(path, arrays | serialize_decision_function(self.classifier))

    @classmethod
    def read_file(cls, path: Path, *, device: str, backend: str) -> Self:
        arrays = read_arrays(path)
        metadata, arrays = migrate_model(json.loads(arrays["about"].item()), arrays)
        classifier = deserialize_decision_function(arrays)
        definition = OutcomeDefinition(tuple(map(tuple, metadata["classes"])), metadata["target"])
        scores = {key[7:]: value for key, value in arrays.items() if key.startswith("scores.")}
        template = Surface(arrays["vertices"], arrays["faces"], metadata["parts"])
        settings = Settings(**metadata["settings"])
        settings = settings.model_copy(update={"device": device, "backend": backend})
        return cls(
            template,
            definition,
            metadata["metrics"],
            settings,
            metadata["space"] and deserialize_space(metadata["space"], template, settings),
            classifier,
            [
                {
                    name: torch.from_numpy(arrays[f"{index}.step{axis or ''}"])
                    for index, name in enumerate(classifier.blocks)
                }
                for axis in range(max(1, len(definition.members) - 1))
            ],
            tuple(metadata.get("training_hashes", ())),
            metadata.get("has_subject_template", False),
            training_scores=TrainingScores(**scores) if scores else None,
            references={
                name: BlockReference(torch.from_numpy(mean), *arrays[f"{i}.deviation"].tolist())
                for i, name in enumerate(classifier.blocks)
                if (mean := arrays.get(f"{i}.reference")) is not None
            },
            schedule=VisitSchedule(**record) if (record := metadata.get("schedule")) else None,
            dilation=torch.from_numpy(arrays["dilation"]) if "dilation" in arrays else None,
            reader_version=metadata.get("reader_version", 1),
            baselines=Baselines(
                {name: Baseline(*v) for name, v in metadata.get("baselines", {}).items()}
            ),
        )
