#!/usr/bin/env bash
# Build a wheel, and run test.sh on it instead of the checkout, with the libraries of the active
# environment or else .venv. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="${VIRTUAL_ENV:-$PWD/.venv}/bin:$PATH"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# From a copy, as setuptools would reuse the stale files of an earlier build.
mkdir "$scratch/source"
cp -r torchfos setup.cfg setup.py pyproject.toml README.md LICENSE "$scratch/source"
python -m pip wheel --quiet --no-deps --wheel-dir "$scratch" "$scratch/source"
python -m pip install --quiet --no-deps --target "$scratch/site" "$scratch"/torchfos-*.whl
# PYTHONSAFEPATH keeps child processes from importing the package in the working directory.
export PYTHONPATH=$scratch/site PYTHONSAFEPATH=1
python -c 'import sys, torchfos; sys.exit(not torchfos.__file__.startswith(sys.argv[1]))' "$PYTHONPATH"
python "$scratch/site/bin/torchfos" --help >/dev/null
scripts/test.sh "$@"
