"""The four representations of Lila et al. 2024: the maps, alone or with one form of shape."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from torchfos.base.chunking import Features, iterate_chunks
from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.estimators.blocks.protocol import Block
from torchfos.estimators.penalty_grid import GramMatrices
from torchfos.evaluation.spectra import compute_spectra
from torchfos.evaluation.split_features import Predictor
from torchfos.mesh.surface import Surface
from torchfos.stats.longitudinal import PersonContrasts

logger = logging.getLogger(__name__)

REPRESENTATIONS = ("maps", "coordinates", "spectrum", "momenta")


@dataclass(frozen=True, eq=False)
class ShapeChanges:
    """The slopes of p people's momenta and (p, s, 3) `vertices`, and the n scans that give them."""

    block: Block
    vertices: torch.Tensor
    scan_vertices: torch.Tensor
    scan_ids: Sequence[str]
    contrasts: PersonContrasts


@dataclass(frozen=True, eq=False)
class ComparedShapes:
    """The block of the subjects' momenta, and their aligned (n, s, 3) `vertices` on `template`."""

    template: Surface
    block: Block
    vertices: torch.Tensor
    ids: Sequence[str]
    spectra_directory: Path | None = None
    slopes: ShapeChanges | None = None


def iterate_representations(
    names: Sequence[str], maps: Mapping[str, MapBlock], shapes: ComparedShapes | None
) -> Iterator[tuple[str, list[Predictor]]]:
    """Yield the title and the predictors of each representation in `names` that is available."""
    unavailable = [name for name in names if not (maps if name == "maps" else shapes)]
    cause = f"the subjects have no {'maps' if shapes else 'individual surfaces'}"
    if len(unavailable) == len(names):
        raise InputError(f"representations: {format_list(names)} cannot be compared, as {cause}")
    if unavailable:
        logger.warning(f"{cause}, so the comparison omits: {format_list(unavailable)}")
    predictors = []
    for name, block in maps.items():
        grams = GramMatrices.from_block(block, name).grams
        predictors.append(build_predictor(block.features, grams, block.used_vertices.numpy()))
    for name in names:
        if name == "maps" and maps:
            yield name, predictors
        elif name != "maps" and shapes:
            title = f"maps + {name}" if maps else name
            yield title, [*predictors, *_build_shape_predictors(name, shapes)]


def _build_shape_predictors(name: str, shapes: ComparedShapes) -> list[Predictor]:
    """Return one form of the shapes and, for people, of their slopes."""
    if not (slopes := shapes.slopes):
        return [_build_shape_predictor(name, shapes)]
    if name == "spectrum":
        faces, directory = shapes.template.faces, shapes.spectra_directory
        spectra = compute_spectra(slopes.scan_vertices, faces, slopes.scan_ids, directory)
        summaries = slopes.contrasts.summarize_values(torch.as_tensor(spectra))
        return [build_predictor(values, is_shape=True) for values in summaries]
    changes = replace(shapes, block=slopes.block, vertices=slopes.vertices)
    return [_build_shape_predictor(name, summary) for summary in (shapes, changes)]


def _build_shape_predictor(name: str, shapes: ComparedShapes) -> Predictor:
    if name == "momenta":
        grams = GramMatrices.from_block(shapes.block, name).grams
        return build_predictor(shapes.block.features, grams, is_shape=True)
    if name == "spectrum":
        faces, directory = shapes.template.faces, shapes.spectra_directory
        spectra = compute_spectra(shapes.vertices, faces, shapes.ids, directory)
        return build_predictor(spectra, is_shape=True)
    axis_grams = [
        GramMatrices.from_block(MapBlock(shapes.template, values), axis).grams
        for axis, values in zip("xyz", shapes.vertices.unbind(2), strict=True)
    ]
    grams = tuple(x + y + z for x, y, z in zip(*axis_grams, strict=True))
    return build_predictor(shapes.vertices, grams, is_shape=True)


def build_predictor(
    values: Features,
    grams: Sequence[torch.Tensor] = (),
    used_columns: np.ndarray | None = None,
    *,
    is_shape: bool = False,
) -> Predictor:
    """Wrap the `used_columns` of (n, ...) `values`. FLDA's `grams` default to the Euclidean one."""
    table = torch.as_tensor(values).flatten(1).numpy(force=True)
    indices = np.arange(table.shape[1]) if used_columns is None else used_columns
    gram = np.zeros((len(table), len(table)))
    for chunk in iterate_chunks(len(indices), len(table)):
        centered = table.take(indices[chunk], 1).astype(float)
        centered -= centered.mean(0)
        gram += centered @ centered.T
    euclidean, *smooth = (_factor_gram(np.asarray(matrix)) for matrix in (gram, *grams))

    def read_values(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return table[np.ix_(rows, indices[columns])]

    return Predictor(read_values, len(indices), euclidean, tuple(smooth or [euclidean]), is_shape)


def _factor_gram(gram: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(gram)
    return vectors * np.sqrt(values.clip(min=0))
