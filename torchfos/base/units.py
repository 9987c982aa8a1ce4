"""The unit of each block and column, from the mapping of the study key `units`."""

from collections.abc import Mapping

LENGTH, DEFAULT_LENGTH_UNIT = "length", "mm"
#: A block or column with this suffix is the rate of change over `time` of the one without it.
SLOPE_SUFFIX = "_slope"


def get_unit(units: Mapping[str, str], name: str) -> str:
    """Return the unit of `length`, a block or a column; empty if it has none or none is known.

    Examples
    --------
    >>> get_unit({"time": "year"}, "shape_slope")
    'mm per year'
    """
    if name in (LENGTH, "shape", "shape_vector"):
        return units.get(LENGTH, DEFAULT_LENGTH_UNIT)
    if name not in units and name.endswith(SLOPE_SUFFIX):
        unit = get_unit(units, name.removesuffix(SLOPE_SUFFIX))
        return divide_units(unit, units.get("time") or "unit of time")
    return units.get(name, "")


def divide_units(numerator: str, denominator: str) -> str:
    """Return text such as `mm per year`, or `per year` for an empty `numerator`."""
    is_plural = denominator in ("years", "months", "weeks", "days", "hours", "points", "sessions")
    return f"{numerator} per {denominator[:-1] if is_plural else denominator}".strip()


def append_unit(label: str, unit: str) -> str:
    """Return the label of an axis or column, such as `Distance (mm)`."""
    return f"{label} ({unit})" if unit else label
