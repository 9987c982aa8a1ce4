"""The format of numbers, which the reports and the terminal share."""

import math
from collections.abc import Callable, Sequence

MISSING_TEXT = "\N{EN DASH}"

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def format_number(value: float, digits: int = 3) -> str:
    """Round `value` to `digits` significant digits; only extreme values get an exponent."""
    if math.isnan(value):
        return MISSING_TEXT
    mantissa, _, exponent = f"{float(f'{value:.{digits}g}'):z,g}".partition("e")
    power = exponent and f"\N{MULTIPLICATION SIGN}10{str(int(exponent)).translate(_SUPERSCRIPTS)}"
    return mantissa.replace("-", "\N{MINUS SIGN}") + power


def format_decimal(value: float, decimals: int = 2) -> str:
    """Round a unitless statistic, such as an AUC, R² or t, to a fixed number of `decimals`."""
    if math.isnan(value):
        return MISSING_TEXT
    return f"{value:z,.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def format_integer(value: float) -> str:
    return format_decimal(value, 0)


def format_quantity(value: float, unit: str, digits: int = 3) -> str:
    """Return text such as `2.41 mm`; `unit` may be empty."""
    return f"{format_number(value, digits)} {unit}".rstrip()


def format_interval(
    value: float,
    interval: Sequence[float],
    formatter: Callable[[float], str] = format_decimal,
    unit: str = "",
) -> str:
    """Return text such as `0.75 (95% CI 0.55 to 0.88)`."""
    low, high = map(formatter, interval)
    return f"{formatter(value)} {unit}".rstrip() + f" (95% CI {low} to {high})"


def format_p_value(p_value: float, level: float = 0.05) -> str:
    """Round `p_value` to two significant digits, or more if it would then cross `level`."""
    if math.isnan(p_value):
        return MISSING_TEXT
    if p_value < 1e-4:
        return format_number(p_value, 2)
    candidates = (f"{p_value:.{digits}g}" for digits in range(2, 18))
    return next(text for text in candidates if (float(text) < level) == (p_value < level))


def format_percentage(fraction: float) -> str:
    """Format `fraction` as a percentage, without rounding it to 0% or 100%."""
    if math.isnan(fraction):
        return MISSING_TEXT
    if 0 < fraction < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < fraction < 1 - 1e-9 else f"{fraction:.0%}"
