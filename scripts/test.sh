#!/usr/bin/env bash
# Lint, type-check and test, with the active environment or else .venv. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="${VIRTUAL_ENV:-$PWD/.venv}/bin:$PATH"
ruff check
ruff format --check --quiet
# mypy runs beside the tests, on the checkout even if PYTHONPATH names a wheel's files.
env -u PYTHONPATH mypy &
status=0
# The groups of tests/conftest.py run in parallel, in its order, each on one thread.
OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 pytest --quiet -n logical --maxprocesses 4 \
  --dist loadgroup --no-loadscope-reorder "$@" || status=$?
wait $!
exit $status
