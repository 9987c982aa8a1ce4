"""Connectome Workbench, the reference for GIFTI files and for resampling."""

import os
import shutil
import subprocess

import pytest


def run_workbench(*arguments):
    """Return the output of `wb_command`. Without it, skip the test, or fail it in CI."""
    if not shutil.which("wb_command"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("wb_command is not installed")
    result = subprocess.run(["wb_command", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "WARNING" not in result.stderr, result.stderr
    return result.stdout
