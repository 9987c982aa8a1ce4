"""Baseline classifiers, their comparison, and simulations."""
