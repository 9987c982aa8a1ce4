"""The report of a DIVAS run."""
