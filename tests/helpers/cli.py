"""The command line, called in this process."""

import sys

import pytest

from torchfos import cli


def run_cli(*arguments):
    """Run a command and return its exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(sys, "argv", ["torchfos", *map(str, arguments)])
        cli.main()
    return exit_info.value.code
