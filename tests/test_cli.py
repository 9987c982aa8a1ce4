from helpers.cli import run_cli

import torchfos


def test_version_option_prints_version(capsys):
    assert run_cli("--version") == 0
    assert capsys.readouterr().out == f"torchfos {torchfos.__version__}\n"
