"""`python scripts/train.py CONFIG` fits the study in CONFIG, as `torchfos fit CONFIG` does."""

import sys

from torchfos.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "fit")
    main()
