#!/usr/bin/env bash
# Runs the tests on one release of torch, in an environment that is kept for the next time:
#
#     [PYTHON=python3.13] scripts/test-on-torch.sh 2.6.0 [pytest's arguments]
#
# The other packages have their pinned versions. For a smaller download, point
# PIP_EXTRA_INDEX_URL at PyTorch's index of CPU builds.
set -euo pipefail

version=${1:?name a release of torch, such as 2.6.0}
shift
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
environment=.venv-torch-$version-$("$python" -c 'import sys; print(sys.implementation.cache_tag)')

[ -d "$environment" ] || "$python" -m venv "$environment"
sed "s/^torch==.*/torch==$version/" constraints.txt > "$environment/constraints.txt"
"$environment/bin/pip" install --quiet --constraint "$environment/constraints.txt" --editable ".[dev]"
(($#)) || set -- --numprocesses 2 --dist worksteal
"$environment/bin/pytest" "$@"
