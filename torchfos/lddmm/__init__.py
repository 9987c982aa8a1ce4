"""Geodesic shooting and diffeomorphic registration."""
