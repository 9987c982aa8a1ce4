"""Readers and writers of surfaces, maps and tables."""
