"""Numbers that stand for a missing value, such as -9999."""

import numpy as np

_REPEATED_DIGITS = [99, 999, 9999, 99999, 999999, 99.9, 999.9, 99.99, 999.99, 777, 888, 7777, 8888]
MISSING_CODES = np.array(
    [
        *_REPEATED_DIGITS,
        *(-code for code in _REPEATED_DIGITS),
        *(9, 77, 88, 98, 997, 998, 9998, 32767, 65535),
        *(-1, -2, -3, -4, -7, -8, -9, -77, -88, -98, -998, -1000, -32767, -32768),
    ]
)
# With fewer other values their range says little, and a small code may be a measurement.
_MIN_VALUE_COUNT, _MAX_SMALL_CODE = 8, 99


def find_missing_codes(values: np.ndarray, typical: np.ndarray | None = None) -> np.ndarray:
    """Return which float `values` are conventional codes, and lie far outside all the others.

    `typical` values, such as those of a training cohort, count among the others.
    """
    is_code = np.isin(values, MISSING_CODES.astype(values.dtype))
    others = values[~is_code] if typical is None else np.concatenate([values[~is_code], typical])
    if not is_code.any() or len(distinct := np.unique(others).astype(float)) < 2:
        return np.zeros_like(is_code)
    low, high, spacing = distinct[0], distinct[-1], np.median(np.diff(distinct))
    gaps = np.maximum(low - values, values - high)
    # A negative code among nonnegative measurements needs less of a gap.
    min_gaps = (high - low) * np.where((values < 0) & (low >= 0), 0.2, 2)
    if len(others) < _MIN_VALUE_COUNT:
        is_code &= np.abs(values) > _MAX_SMALL_CODE
    return is_code & (gaps > min_gaps) & (gaps > 3 * spacing)
