"""A Gaussian as a filter between two B-splines: exp(-(x - y)² / w²) ≈ Σ W(x - g) F(g - h) W(y - h).

g and h are the nodes of a grid, and frequencies are in cycles per node.
"""

import math

import numpy as np

_ALIASES = np.arange(-3, 4)[:, None]


def _compute_spectra(
    frequencies: np.ndarray, nodes_per_width: float, order: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (aliases, k) spectra of the Gaussian and of two splines of `order` nodes."""
    aliased, scale = frequencies + _ALIASES, math.sqrt(math.pi) * nodes_per_width
    return scale * np.exp(-math.pi * (scale * aliased) ** 2), np.sinc(aliased) ** (2 * order)


def compute_filter_spectrum(
    frequencies: np.ndarray, nodes_per_width: float, order: int
) -> np.ndarray:
    """Return the least-squares F at (k,) `frequencies`."""
    gaussian, splines = _compute_spectra(frequencies, nodes_per_width, order)
    return (gaussian * splines).sum(0) / splines.sum(0) ** 2


def estimate_filter_error(nodes_per_width: float, order: int) -> float:
    """Return the relative RMS error of a product with white noise, in three dimensions."""
    gaussian, splines = _compute_spectra(np.fft.fftfreq(64), nodes_per_width, order)
    represented = ((gaussian * splines).sum(0) / splines.sum(0)) ** 2
    return math.sqrt(3 * abs(1 - represented.sum() / np.square(gaussian).sum()))
