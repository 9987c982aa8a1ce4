"""From registered scans to people: each one's mean and slope of shape, size and maps.

Each scan is registered on its own, at the template's size. A person's shape slope has the change of
size restored, as if all visits had been scaled by one factor:

    slope of the momenta + slope of the log size x the momenta that dilate the template.
"""

from dataclasses import dataclass, replace

import torch

from torchfos.base.units import SLOPE_SUFFIX
from torchfos.cohort.people import People, VisitSchedule
from torchfos.lddmm.alignment import compute_size
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.lddmm.velocity_inversion import solve_momenta
from torchfos.results.registration_previews import SINGLE_VISIT_STATUS
from torchfos.workflows.registered_cohort import RegisteredCohort


@dataclass(frozen=True, eq=False)
class ShapeSlopes:
    """The change of p people's (p, s, 3) `momenta` and (p,) `log_sizes` per unit of time.

    The (s, 3) `dilation` momenta raise the template's log size at a rate of 1. They are 0 if
    registration keeps sizes.
    """

    momenta: torch.Tensor
    log_sizes: torch.Tensor
    dilation: torch.Tensor


@dataclass(frozen=True, eq=False)
class RegisteredPeople(RegisteredCohort):
    """A row per person: `shapes` has the means, and `maps` each `NAME` and `NAME_slope`.

    `shapes.table` still has a row for each of the `scans`.
    """

    scans: RegisteredCohort
    people: People
    schedule: VisitSchedule
    shape_slopes: ShapeSlopes | None

    def compute_vertex_slopes(self) -> torch.Tensor:
        """Return the (p, s, 3) change of the aligned vertices per unit of time."""
        return self.people.contrasts.summarize_values(align_visits(self.scans))[1]


def align_visits(scans: RegisteredCohort) -> torch.Tensor:
    """Return the (n, s, 3) aligned vertices of `scans`, with one scale for each person."""
    shapes, people = scans.require_shapes(), People.from_scans(scans.metadata)
    aligned = shapes.compute_aligned_vertices()
    if size := shapes.space.size:
        person_sizes = people.contrasts.summarize_values(shapes.sizes.log())[0].exp()
        sizes = size * shapes.sizes / person_sizes[people.person_indices]
        resize_shapes(shapes.space, aligned, sizes)
    return aligned


def resize_shapes(space: ShapeSpace, shapes: torch.Tensor, sizes: torch.Tensor) -> None:
    """Scale (n, s, 3) `shapes` in place, about their centroids, to the (n,) RMS radii `sizes`."""
    for vertices, size in zip(shapes, sizes.tolist(), strict=True):
        surface, center = space.template.with_vertices(vertices), vertices.mean(0)
        scale = size / compute_size(surface, space.has_correspondence)
        vertices.sub_(center).mul_(scale).add_(center)


def get_scans(registered: RegisteredCohort) -> RegisteredCohort:
    """Return the cohort with a row for each scan."""
    return registered.scans if isinstance(registered, RegisteredPeople) else registered


def flag_single_visits(scans: RegisteredCohort) -> RegisteredCohort:
    """Mark as failed the scans of people whose failed registrations leave fewer than two visits."""
    if scans.metadata.time is None or not ((shapes := scans.shapes) and shapes.failures):
        return scans
    people, rows = People.from_scans(scans.metadata), list[int]()
    for own_rows in people.scan_rows:
        valid_rows = [row for row in own_rows.tolist() if row not in shapes.failures]
        rows += valid_rows if len(set(people.times[valid_rows])) < 2 else []
    messages = {
        row: f"{scans.metadata.format_subject(row)}: has no other valid visit" for row in rows
    }
    table = shapes.table.copy()
    table.loc[rows, "status"] = SINGLE_VISIT_STATUS
    previews = shapes.previews and replace(shapes.previews, statuses=table["status"].to_numpy(str))
    shapes = replace(shapes, table=table, failures=shapes.failures | messages, previews=previews)
    return replace(scans, shapes=shapes)


def summarize_people(
    scans: RegisteredCohort,
    schedule: VisitSchedule | None = None,
    dilation: torch.Tensor | None = None,
) -> RegisteredPeople:
    """Return each person's means and slopes. To score, pass a model's `schedule` and `dilation`."""
    people = People.from_scans(scans.metadata)
    schedule, summarize = schedule or people.build_schedule(), people.contrasts.summarize_values
    maps = {}
    for name, values in scans.maps.items():
        maps[name], maps[name + SLOPE_SUFFIX] = summarize(values)
    means = slopes = None
    if shapes := scans.shapes:
        momenta, momentum_slopes = summarize(shapes.momenta)
        log_sizes, log_size_slopes = summarize(shapes.sizes.log())
        dilation = _solve_dilation(shapes.space) if dilation is None else dilation
        momentum_slopes.flatten(1).addr_(log_size_slopes.float(), dilation.flatten())
        slopes = ShapeSlopes(momentum_slopes, log_size_slopes, dilation)
        means = replace(
            shapes,
            momenta=momenta,
            vertices=summarize(shapes.compute_aligned_vertices())[0],
            distances=summarize(shapes.distances)[0],
            sizes=log_sizes.exp(),
        )
    metadata = people.summarize_metadata(schedule)
    fields = vars(replace(scans, metadata=metadata, shapes=means, maps=maps))
    return RegisteredPeople(
        **fields, scans=scans, people=people, schedule=schedule, shape_slopes=slopes
    )


def _solve_dilation(space: ShapeSpace) -> torch.Tensor:
    points = space.template.vertices
    radial = (points - points.mean(0)) * (space.size is not None)
    return solve_momenta(points.to(space.device), radial, space.kernel, space.backend).float()
