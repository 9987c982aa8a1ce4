#!/usr/bin/env bash
# Install torchfos and its development tools into .venv. Arguments, such as `demo`, go to torchfos.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python3.15 -m venv "$root/.venv"
"$root/.venv/bin/python" -m pip install --quiet --editable "$root[dev]"
if (($#)); then
  "$root/.venv/bin/torchfos" "$@"
fi
