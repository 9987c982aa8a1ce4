"""A pair formula as a list of scalar operations, for a compiler that has no 3-vectors."""

import functools

from torchfos.kernels.formulas import Formula


@functools.cache
def trace_formula(formula: Formula) -> tuple[str | float, ...]:
    """Return six indices into a list of scalars, then an operator and two operands for each step.

    The list starts with d, the profile, and the components of `vectors_i` and of `vectors_j`; each
    step appends to it. Operands are indices into it, but a `constant` has its value first. The six
    indices hold what to add to point i's sums. The tuple is flat, as Triton 3.6 takes no nested
    constants.
    """
    steps: list[str | float] = []
    input_count = 6 + 6 * formula.vector_count

    def record_step(operator: str, left: float, right: int = 0) -> int:
        steps.extend((operator, left, right))
        return input_count + len(steps) // 3 - 1

    class Value:
        def __init__(self, *indices: int) -> None:
            self.indices = indices

        def _combine(self, operator: str, other: Value | float) -> Value:
            right = other.indices if isinstance(other, Value) else (record_step("constant", other),)
            size = max(len(self.indices), len(right))
            operands = (operand * (size // len(operand)) for operand in (self.indices, right))
            return Value(*(record_step(operator, *pair) for pair in zip(*operands, strict=True)))

        __add__ = functools.partialmethod(_combine, "+")
        __sub__ = functools.partialmethod(_combine, "-")
        __mul__ = functools.partialmethod(_combine, "*")

        def __neg__(self) -> Value:
            return self * -1.0

        def __or__(self, other: Value) -> Value:
            x, y, z = map(Value, (self * other).indices)
            return x + y + z

    d, profile, *vectors = (
        Value(first, first + 1, first + 2) for first in range(0, input_count, 3)
    )
    vectors_i, vectors_j = vectors[: formula.vector_count], vectors[formula.vector_count :]
    (first, second), _ = formula.evaluate_pair(
        d, tuple(map(Value, profile.indices)), vectors_i, vectors_j
    )
    return (*first.indices, *second.indices, *steps)
