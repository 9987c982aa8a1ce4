"""Distances between a deformed template and a subject."""
