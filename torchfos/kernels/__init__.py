"""Sums of Gaussian mixtures over pairs of points, on several back ends."""
