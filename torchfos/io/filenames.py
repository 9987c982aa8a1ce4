"""File names for user-defined names of maps and parts."""

import re
from collections.abc import Iterable


def build_file_stems(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to a file stem that is valid and unique on any file system."""
    stems: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w-]+", "_", name)[:60]
        while stem.casefold() in map(str.casefold, stems.values()):
            stem += "_"
        stems[name] = stem
    return stems
