"""Landmark errors of left and right molars, which are registered with `registration.reflect`.

    python benchmarks/molars.py                # all 29 teeth
    python benchmarks/molars.py --step 2       # every second one

Each of a tooth's 18 landmarks is carried to the template. Its error is the mean distance from each
landmark's median, in RMS radii. The teeth are from Boyer et al. 2011.
"""

import argparse

import pandas as pd
import torch
from cortex_data import DATA

import torchfos
from torchfos.mesh.closest_points import find_closest_points
from torchfos.mesh.geometry import compute_area_radius


def compute_errors(landmarks: list[torch.Tensor], radius: float) -> torch.Tensor:
    points = torch.stack(landmarks)
    return (points - points.quantile(0.5, 0)).norm(dim=2).mean(1) / radius


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=1)
    directory = DATA / "cohorts/molars"
    table = pd.read_csv(directory / "subjects.csv")[:: parser.parse_args().step]
    indices = pd.read_csv(directory / "landmark_vertices.csv", index_col="id")
    surfaces = [torchfos.read_surface(directory / f"{name}.ply") for name in table.id]
    cohort = torchfos.Cohort(surfaces=surfaces, ids=table.id)
    registered = torchfos.register_cohort(cohort, registration={"reflect": True})

    template, space = registered.template, registered.shapes.space
    aligned, carried = [], []
    for name, surface, deformed in zip(table.id, surfaces, registered.vertices, strict=True):
        aligned.append(space.align_surface(surface).vertices[indices.loc[name].tolist()])
        closest = find_closest_points(template.with_vertices(deformed), aligned[-1])
        carried.append((template.vertices[closest.corners] * closest.weights[..., None]).sum(1))
    radius = compute_area_radius(template)
    errors = table[["id", "mirrored"]].assign(
        aligned=compute_errors(aligned, radius), registered=compute_errors(carried, radius)
    )
    print(errors.round(3).to_string(index=False))
    print(errors[["aligned", "registered"]].agg(["median", "max"]).round(3))


if __name__ == "__main__":
    main()
