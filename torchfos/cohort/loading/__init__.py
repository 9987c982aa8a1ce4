"""Loading a Cohort from a StudyConfig, with one source per type of input."""
