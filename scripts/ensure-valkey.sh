#!/bin/sh
# Installs Valkey into .tools, for the tests and benchmarks of replicas and clusters.
set -eu
cd "$(dirname "$0")/.."
. scripts/packages.sh

have valkey-server || [ -x .tools/bin/valkey-server ] || conda_install 'valkey-server>=9'
