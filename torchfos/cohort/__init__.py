"""`Cohort` and its validation."""
