"""Readers of delimited text and spreadsheets."""
