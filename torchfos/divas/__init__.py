"""Data integration via analysis of subspaces: the variation that blocks of data share."""
