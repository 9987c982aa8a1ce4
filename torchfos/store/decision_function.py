"""A decision function as the arrays of `model.npz`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchfos.estimators.decision_function import DecisionFunction, FittedBlock
from torchfos.stats.calibration import Calibration
from torchfos.stats.covariates import CovariateEncoder
from torchfos.stats.quadratic_form import QuadraticForm
from torchfos.store.atomic import CorruptFileError


def serialize_decision_function(function: DecisionFunction) -> dict[str, np.ndarray]:
    """Return arrays of numbers and strings, which `numpy.savez` stores without pickle."""
    arrays = {
        "blocks": np.array(list(function.blocks), str),
        "numeric": np.array(function.encoder.numeric_names, str),
        "levels": np.array(function.encoder.levels, str),
        "means": function.encoder.means,
        "scales": function.encoder.scales,
    }
    tensors = {
        "effects": function.effects,
        "boundary.quadratic": function.score_function.quadratic,
        "boundary.linear": function.score_function.linear,
        "boundary.constant": function.score_function.constant,
    }
    for index, block in enumerate(function.blocks.values()):
        tensors[f"{index}.mean"], tensors[f"{index}.direction"] = block.mean, block.direction
        tensors[f"{index}.coef"], tensors[f"{index}.spread"] = block.coef, block.projection_std
    # Optional keys, which the first models of format 1 lack.
    for name, knots in function.encoder.knots.items():
        arrays[f"knots.{function.encoder.numeric_names.index(name)}"] = np.array(knots)
    if function.log_scales is not None:
        tensors["log_scales"] = function.log_scales
    if calibration := function.calibration:
        arrays["calibration"] = np.array([calibration.slope, *calibration.intercepts])
    arrays["kinds"] = np.array([block.kind for block in function.blocks.values()])
    return arrays | {key: tensor.numpy(force=True) for key, tensor in tensors.items()}


def deserialize_decision_function(arrays: Mapping[str, np.ndarray]) -> DecisionFunction:
    """Invert `serialize_decision_function`. A missing key raises `CorruptFileError`."""

    def get_array(key: str) -> np.ndarray:
        if key not in arrays:
            raise CorruptFileError(f"the stored model has no array '{key}'; fit it again")
        return arrays[key]

    def get_tensors(prefix: object, *names: str) -> list[torch.Tensor]:
        return [torch.tensor(get_array(f"{prefix}.{name}")) for name in names]

    names = get_array("blocks").tolist()
    # Without `kinds`, the name `shape` is reserved for the momenta.
    kinds: Any = arrays.get("kinds", np.where(np.equal(names, "shape"), "shape", "map")).tolist()
    blocks = {
        name: FittedBlock(kinds[index], *get_tensors(index, "mean", "direction", "coef", "spread"))
        for index, name in enumerate(names)
    }
    numeric_names = tuple(get_array("numeric").tolist())
    levels = tuple((name, level) for name, level in get_array("levels").tolist())
    knots = {
        name: tuple(arrays[key].tolist())
        for index, name in enumerate(numeric_names)
        if (key := f"knots.{index}") in arrays
    }
    encoder = CovariateEncoder(
        numeric_names, levels, get_array("means"), get_array("scales"), knots
    )
    log_scales = torch.tensor(arrays["log_scales"]) if "log_scales" in arrays else None
    score_function = QuadraticForm(*get_tensors("boundary", "quadratic", "linear", "constant"))
    line = arrays["calibration"].tolist() if "calibration" in arrays else None
    calibration = Calibration(line[0], tuple(line[1:])) if line else None
    return DecisionFunction(
        blocks, encoder, torch.tensor(get_array("effects")), score_function, log_scales, calibration
    )
