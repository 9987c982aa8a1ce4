"""Triton kernels over tiles of 32 points, one point to each thread of a warp.

Points are packed as (batch, components, s). A program owns a few points, and visits the tiles
whose boxes are within the cutoff radius of theirs, found through the boxes of groups of 32 tiles.
It meets each pair from both sides, so that no two programs write to one sum, and results repeat
exactly.

Boxes are stored as (batch, groups, 6, 33): the low and high corners of a group's tiles, and last
its own. Tuples stand for lists, which Triton does not have.
"""

# mypy: allow-untyped-defs, disable-error-code="assignment"
# Triton reads annotations as directions to its compiler.

import triton
import triton.language as tl

TILE = tl.constexpr(32)
GROUP = tl.constexpr(32 * 32)
BOXES = tl.constexpr(33)
# The columns of a table of terms. EXPONENT is that of 2 per unit of r².
EXPONENT, VALUE, FIRST_DERIVATIVE, SECOND_DERIVATIVE, CUTOFF_RADIUS_SQUARED, COLUMNS = map(
    tl.constexpr, range(6)
)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["point_count", "components"])
def compute_bounding_boxes(points, boxes, point_count, components):
    """Bound one group of one subject, and each of its tiles."""
    groups = tl.cdiv(point_count, GROUP)
    subject, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    lanes = tl.arange(0, TILE)
    index = group * GROUP + lanes[:, None] * TILE + lanes[None, :]
    boxes += tl.program_id(0) * 6 * BOXES
    for axis in tl.static_range(3):
        values = tl.load(
            points + (subject * components + axis) * point_count + index, index < point_count
        )
        low = tl.min(tl.where(index < point_count, values, _INFINITY), 1)
        high = tl.max(tl.where(index < point_count, values, -_INFINITY), 1)
        tl.store(boxes + axis * BOXES + lanes, low)
        tl.store(boxes + axis * BOXES + TILE, tl.min(low))
        tl.store(boxes + (3 + axis) * BOXES + lanes, high)
        tl.store(boxes + (3 + axis) * BOXES + TILE, tl.max(high))


@triton.jit
def _load_points(points, point_count, index, components: tl.constexpr):
    """Load the components of some points. Past the last point they are zero, and so add nothing."""
    values = ()
    for component in tl.static_range(components):
        values += (tl.load(points + component * point_count + index, index < point_count, 0),)
    return values


@triton.jit
def _compute_box_distances(box, boxes):
    """Return the squared distances from one box to the boxes at these addresses."""
    squared_distance = 0
    for axis in tl.static_range(3):
        low, high = tl.load(boxes + axis * BOXES), tl.load(boxes + (3 + axis) * BOXES)
        gap = tl.maximum(tl.maximum(low - box[axis][1], box[axis][0] - high), 0)
        squared_distance += gap * gap
    return squared_distance


@triton.jit
def _evaluate_profile(d, table, terms):
    """Return k, -2k' and 4k'' of the first `terms` terms. The compiler drops what is not used."""
    squared_distance = d[0] * d[0] + d[1] * d[1] + d[2] * d[2]
    e = tl.exp2(squared_distance * tl.load(table + EXPONENT))
    k = e * tl.load(table + VALUE)
    first_derivative = e * tl.load(table + FIRST_DERIVATIVE)
    second_derivative = e * tl.load(table + SECOND_DERIVATIVE)
    for term in range(1, terms):
        row = table + term * COLUMNS
        e = tl.exp2(squared_distance * tl.load(row + EXPONENT))
        k += e * tl.load(row + VALUE)
        first_derivative += e * tl.load(row + FIRST_DERIVATIVE)
        second_derivative += e * tl.load(row + SECOND_DERIVATIVE)
    return k, first_derivative, second_derivative


@triton.jit
def _visit_near_tiles(
    visit: tl.constexpr, total, extra, inputs, vectors_i, first, components: tl.constexpr
):
    """Let `visit` add to `total` each tile near the points `vectors_i`, from the tile `first`."""
    points, point_count, boxes, table, terms = inputs
    box = ()
    for axis in tl.static_range(3):
        box += ((tl.min(vectors_i[axis]), tl.max(vectors_i[axis])),)
    lanes, groups, cutoff_squared = (
        tl.arange(0, TILE),
        tl.cdiv(point_count, GROUP),
        tl.load(table + CUTOFF_RADIUS_SQUARED),
    )
    for start in range(first // TILE, groups, TILE):
        near = start + lanes
        box_distances = _compute_box_distances(
            box, boxes + tl.minimum(near, groups - 1) * 6 * BOXES + TILE
        )
        near = tl.where((box_distances < cutoff_squared) & (near < groups), near, groups)
        group = tl.min(near)
        while group < groups:
            box_distances = _compute_box_distances(box, boxes + group * 6 * BOXES + lanes)
            used = tl.zeros_like(lanes)
            for term in range(terms):
                used += box_distances < tl.load(table + term * COLUMNS + CUTOFF_RADIUS_SQUARED)
            # A tile's index and its number of terms, in one number, which one reduction finds.
            used = tl.where(group * TILE + lanes < first, 0, used)
            pending = tl.where(used > 0, used * TILE + lanes, 0)
            job = tl.max(pending)
            while job > 0:
                index = (group * TILE + job % TILE) * TILE + lanes
                vectors_j = _load_points(points, point_count, index[None, :], components)
                d = (
                    vectors_i[0] - vectors_j[0],
                    vectors_i[1] - vectors_j[1],
                    vectors_i[2] - vectors_j[2],
                )
                profile = _evaluate_profile(d, table, job // TILE)
                total = visit(total, extra, d, profile, vectors_i, vectors_j, index)
                pending = tl.where(pending == job, 0, pending)
                job = tl.max(pending)
            near = tl.where(near == group, groups, near)
            group = tl.min(near)
    return total


@triton.jit
def _add_pairs(sums, program, d, profile, vectors_i, vectors_j, _index):
    """Run the result of `trace_formula`. The loop unrolls into plain arithmetic."""
    values = d + profile + vectors_i + vectors_j
    for offset in tl.static_range(6, len(program), 3):
        if program[offset] == "+":
            values += (values[program[offset + 1]] + values[program[offset + 2]],)
        elif program[offset] == "-":
            values += (values[program[offset + 1]] - values[program[offset + 2]],)
        elif program[offset] == "*":
            values += (values[program[offset + 1]] * values[program[offset + 2]],)
        else:
            values += (tl.full((), program[offset + 1], d[0].dtype),)
    added = ()
    for component in tl.static_range(6):
        added += (sums[component] + values[program[component]],)
    return added


@triton.jit(do_not_specialize=["point_count", "terms"])
def sum_pairs(
    points,
    boxes,
    table,
    out,
    point_count,
    terms,
    program: tl.constexpr,
    components: tl.constexpr,
    rows: tl.constexpr,
):
    """Write the (batch, s, 6) sums of a formula for `rows` points of one subject."""
    blocks = tl.cdiv(point_count, rows)
    subject, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    points += subject * components * point_count
    boxes += subject * tl.cdiv(point_count, GROUP) * 6 * BOXES
    index = block * rows + tl.arange(0, rows)
    vectors_i = _load_points(
        points, point_count, tl.minimum(index, point_count - 1)[:, None], components
    )
    zero = tl.zeros((rows, TILE), out.dtype.element_ty)
    inputs = points, point_count, boxes, table, terms
    sums = zero, zero, zero, zero, zero, zero
    sums = _visit_near_tiles(_add_pairs, sums, program, inputs, vectors_i, 0, components)
    out += (subject * point_count + index) * 6
    for component in tl.static_range(6):
        tl.store(out + component, tl.sum(sums[component], 1), index < point_count)


@triton.jit
def _add_product(total, extra, _d, profile, _vectors_i, _vectors_j, index):
    values, point_count, width, column_index, halved_below = extra
    k = profile[0] * tl.where(index < halved_below, 0.5, 1.0)[None, :]
    inside = (index < point_count)[:, None] & (column_index < width)[None, :]
    block = tl.load(values + index.to(tl.int64)[:, None] * width + column_index[None, :], inside, 0)
    return tl.dot(k, block, total, "tf32x3", out_dtype=total.dtype)


@triton.jit(do_not_specialize=["point_count", "terms", "half"])
def apply_kernel(
    points,
    boxes,
    table,
    values,
    out,
    point_count,
    terms,
    width,
    half,
    rows: tl.constexpr,
    columns: tl.constexpr,
):
    """Write one block of K @ values. With `half`, U @ values for a block-triangular U."""
    first = tl.program_id(0) * rows
    index, column_index = (
        first + tl.arange(0, rows),
        tl.program_id(1) * columns + tl.arange(0, columns),
    )
    vectors_i = _load_points(points, point_count, tl.minimum(index, point_count - 1)[:, None], 3)
    total = tl.zeros((rows, columns), out.dtype.element_ty)
    extra = values, point_count, width, column_index, half * (first + rows)
    inputs = points, point_count, boxes, table, terms
    total = _visit_near_tiles(
        _add_product, total, extra, inputs, vectors_i, half * first // TILE, 3
    )
    inside = (index < point_count)[:, None] & (column_index < width)[None, :]
    tl.store(out + index.to(tl.int64)[:, None] * width + column_index[None, :], total, inside)
