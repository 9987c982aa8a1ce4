"""What one pair of points adds to a kernel sum. Every back end runs these definitions.

A formula is plain arithmetic on scalars and 3-vectors, with `|` for the dot product. It gets

    d          q_i - q_j
    profile    (k, -2k', 4k'') at |d|², with derivatives by r²
    vectors_i  the vectors of point i, its position first; `vectors_j` has those of point j

and returns two vectors to add to point i's sums, then the two for point j's, so that a back end
may visit each pair once. It must be linear in the profile, and a point whose vectors are zero,
its position aside, must add nothing to the others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Formula:
    """A pair's arithmetic, its number of vectors per point, and of derivatives of k."""

    evaluate_pair: Callable[[Any, Any, Any, Any], Any]
    vector_count: int
    derivative_count: int


def _evaluate_geodesic(d: Any, profile: Any, vectors_i: Any, vectors_j: Any) -> Any:
    """Hamilton's equations for H = ½ Σ k p_i·p_j: from (q, p) to their time derivatives."""
    k, first_derivative, _ = profile
    p_i, p_j = vectors_i[1], vectors_j[1]
    force = first_derivative * (p_i | p_j) * d
    return (k * p_j, force), (k * p_i, -force)


def _evaluate_geodesic_adjoint(d: Any, profile: Any, vectors_i: Any, vectors_j: Any) -> Any:
    """From (q, p) and the cotangents (a, b) of the derivatives to those of q and p."""
    k, first_derivative, second_derivative = profile
    _, p_i, a_i, b_i = vectors_i
    _, p_j, a_j, b_j = vectors_j
    b = b_i - b_j
    inner_product, b_dot_d = p_i | p_j, b | d
    radial_factor = (
        first_derivative * ((a_i | p_j) + (a_j | p_i)) + second_derivative * inner_product * b_dot_d
    )
    position_gradient = first_derivative * inner_product * b - radial_factor * d
    weight = first_derivative * b_dot_d
    return (position_gradient, k * a_j + weight * p_j), (-position_gradient, k * a_i + weight * p_i)


def _evaluate_varifold(d: Any, profile: Any, vectors_i: Any, vectors_j: Any) -> Any:
    """Hamilton's equations for H = ¼ Σ k (s_i·s_j) (u_i·u_j)²: (q, u, s) to ∂H/∂u and -∂H/∂q.

    u is a normal as long as the root of its area, and s·s is the sign between two surfaces.
    """
    k, first_derivative, _ = profile
    _, u_i, s_i = vectors_i
    _, u_j, s_j = vectors_j
    inner_product = u_i | u_j
    signed_product = (s_i | s_j) * inner_product
    weight, force = k * signed_product, first_derivative * signed_product * inner_product * 0.5 * d
    return (weight * u_j, force), (weight * u_i, -force)


GEODESIC = Formula(_evaluate_geodesic, vector_count=2, derivative_count=1)
GEODESIC_ADJOINT = Formula(_evaluate_geodesic_adjoint, vector_count=4, derivative_count=2)
VARIFOLD = Formula(_evaluate_varifold, vector_count=3, derivative_count=1)
