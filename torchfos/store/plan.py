"""What a run is to register. Shards follow the plan, and `status` counts by it.

No result depends on it: a registration is found by its own key.
"""

import json
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from torchfos.base.hashing import hash_content
from torchfos.config.settings import Settings
from torchfos.config.study import StudyConfig
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.mesh.surface import Surface
from torchfos.store.atomic import CorruptFileError, read_arrays, write_arrays
from torchfos.store.layout import PLAN_FILE
from torchfos.store.run_directory import RunDirectory
from torchfos.store.shape_space import deserialize_space, serialize_space


def hash_study(config: StudyConfig, purpose: str) -> str:
    """Hash a study with its subject table, and whether it is to be fitted or only registered."""
    table = np.frombuffer(config.subjects.read_bytes(), np.uint8)
    return hash_content(purpose, config.model_dump_json(exclude={"cluster", "device"}), table)


@dataclass(frozen=True, eq=False)
class Plan:
    """The space, and each subject's row in the study's table, id and registration key.

    `study_hash` is empty for a cohort in memory. Only `fit` and `compare` plan with an outcome.
    """

    study_hash: str
    space: ShapeSpace
    rows: list[int]
    ids: list[str]
    keys: list[str]
    has_outcome: bool = False


def write_plan(run: RunDirectory, plan: Plan) -> None:
    """Write the plan unless it is unchanged, as `status` compares its age with the results'."""
    with suppress(FileNotFoundError, CorruptFileError):
        stored = read_arrays(run.path / PLAN_FILE)
        stored_hash = json.loads(stored["about"].item())["source"]
        has_same_keys = stored["keys"].tolist() == plan.keys
        if plan.study_hash and stored_hash == plan.study_hash and has_same_keys:
            return
    template = plan.space.template
    metadata = {"source": plan.study_hash, "parts": template.parts, **serialize_space(plan.space)}
    arrays = {
        "vertices": template.vertices.numpy(),
        "faces": template.faces.numpy(),
        "rows": plan.rows,
        "ids": plan.ids,
        "keys": plan.keys,
        "has_outcome": plan.has_outcome,
        "about": json.dumps(metadata | {"term": plan.space.options.data_term}),
    }
    write_arrays(run.path / PLAN_FILE, arrays)


def read_plan(run: RunDirectory, settings: Settings) -> Plan | None:
    """Return the plan, to execute with `settings`; None if it is absent or corrupt."""
    try:
        arrays = read_arrays(run.path / PLAN_FILE)
    except FileNotFoundError, CorruptFileError:
        return None
    metadata = json.loads(arrays["about"].item())
    template = Surface(arrays["vertices"], arrays["faces"], metadata["parts"])
    space = deserialize_space(metadata, template, settings.with_data_term(metadata["term"]))
    rows, ids, keys = (arrays[key].tolist() for key in ("rows", "ids", "keys"))
    return Plan(metadata["source"], space, rows, ids, keys, bool(arrays.get("has_outcome", True)))
