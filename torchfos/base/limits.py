"""The largest input that is accepted. Each limit is far above real use."""

from torchfos.base.errors import InputError

MAX_VERTICES = 2_000_000
MAX_FACES = 2 * MAX_VERTICES + 100_000
MAX_SUBJECTS = 200_000
MAX_VOXELS = 2**30

# Sizes are those after decompression.
MAX_MESH_BYTES = 512 * 2**20
MAX_TABLE_BYTES = 2048 * 2**20
MAX_STUDY_BYTES = 2**18


def check_limit(count: int, limit: int, unit: str, location: object) -> None:
    """Raise if `count` of `unit` (such as "vertices") exceeds `limit`, naming the `location`."""
    if count > limit:
        raise InputError(f"{location}: has more than the limit of {limit:,} {unit}")
