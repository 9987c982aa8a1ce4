"""Typed results of each analysis, and their export."""
