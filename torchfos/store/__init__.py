"""The format of a run directory: its file names, keys, serializers and atomic writes."""
