"""Parsers of mesh and map file formats."""
