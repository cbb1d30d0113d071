#!/bin/sh
# Puts the servers that the benchmarks' peers need into .tools, from conda-forge and npm.
set -eu
. scripts/packages.sh
PATH="$PATH:$PWD/.tools/bin"

missing=
have initdb || missing="$missing postgresql"
have temporal || missing="$missing temporalio-cli"
[ -z "$missing" ] || conda_install $missing || echo "The peers that need$missing will be left out." >&2

# Restate's makers publish its server on npm. Its licence (BSL) allows fetching it, but not shipping it.
if ! have restate-server; then
    if have npm && npm install --silent --ignore-scripts --no-save --prefix .tools/npm @restatedev/restate-server; then
        mkdir -p .tools/bin
        ln -sf "$PWD"/.tools/npm/node_modules/@restatedev/restate-server-*/bin/restate-server .tools/bin/
    else
        echo "Restate will be left out, as its server could not be installed with npm." >&2
    fi
fi

# Snakemake pins many libraries, so it has an environment of its own.
if ! have snakemake; then
    if .venv/bin/python -m venv .tools/snakemake && .tools/snakemake/bin/pip install --quiet snakemake; then
        mkdir -p .tools/bin
        ln -sf "$PWD"/.tools/snakemake/bin/snakemake .tools/bin/
    else
        echo "Snakemake will be left out, as it could not be installed." >&2
    fi
fi
