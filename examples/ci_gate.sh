#!/usr/bin/env bash
# Let a model ship only if its run was healthy and its files are what they should be.
#
#   examples/ci_gate.sh RUN_FOLDER MODEL_FOLDER
#
# Each command exits with 1 on a finding and with 2 if it could not do its work.
set -euo pipefail
policy="$(dirname "$0")/../configs/release-gate.yaml"

ckptwatch check "$1" --fail-on warning
ckptwatch inspect "$2" --policy "$policy" --fail-on warning
ckptwatch validate "$2" --policy "$policy" --fail-on warning
echo "Fit to ship."
