"""The error that invalid input raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Invalid input that the user can correct.

    Each of `problems` is one message that names the file, the subject and the cause, where these
    apply. The command line prints them without a traceback and exits with status 2.
    """

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class ErrorCollector(list[str]):
    """Error messages that are accumulated and then raised together."""

    @contextmanager
    def collect_errors(self, prefix: str = "") -> Iterator[None]:
        """Append the messages of an `InputError` that the block raises, and suppress it."""
        try:
            yield
        except InputError as error:
            self.extend(prefix + message for message in error.problems)

    def raise_if_any(self) -> None:
        """Raise one `InputError` with each distinct message, if there are any."""
        if self:
            raise InputError(*dict.fromkeys(self))
