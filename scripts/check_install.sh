#!/usr/bin/env bash
# Installs a wheel, and then the committed tree through git, and runs `mm-models ask` from another folder with each.
# The argument is a Python that already has the dependencies.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$python" -m pip wheel --quiet --no-deps --wheel-dir . "$root"
for source in ./*.whl "git+file://$root"; do
    rm -rf site
    "$python" -m pip install --quiet --no-deps --target site "$source"
    PYTHONPATH=$work/site "$python" -c "from importlib.util import find_spec; assert '/site/' in find_spec('mm_models').origin"
    PYTHONPATH=$work/site site/bin/mm-models ask "What is the capital of France?" --max-new-tokens 12 | grep Paris
done
