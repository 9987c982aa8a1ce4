"""Checks that each subject's values are plausible, given those of the other subjects."""
