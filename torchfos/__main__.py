"""`python -m torchfos` is the `torchfos` command."""

from torchfos.cli import main

main()
