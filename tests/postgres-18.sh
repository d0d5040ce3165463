#!/usr/bin/env bash
# Installs Postgres 18 from conda-forge, and runs the tests that depend on the database's behaviour on it. Arguments
# name other tests to run in their place. `--install` stops after the installation.
#
# It needs micromamba, and whatever tests/run.sh needs.
set -euo pipefail
cd "$(dirname "$0")/.."

version=18.6
cache="${XDG_CACHE_HOME:-$HOME/.cache}"
# Under root, Postgres runs as `nobody`, who cannot enter root's home.
((EUID != 0)) || cache=/var/cache
prefix="$cache/toolway-tests/postgres-$version"

command -v micromamba >/dev/null || { echo "$0 needs micromamba; see docs/development.md" >&2; exit 1; }
if [[ ! -f "$prefix.done" ]]; then
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "postgresql=$version"
    touch "$prefix.done"
fi
[[ "${1:-}" != --install ]] || exit 0

tests=(
    database_roles:: database_tls:: startup:: upgrade:: isolation:: durable_calls:: records:: call_log:: call_log_packs:: neighbours::group_commit:: call_log_partitions:: sealing::
    runs::durability:: runs::plans:: rotation:: set_aside:: filters:: cluster::placement::
)
(($# == 0)) || tests=("$@")
# The tests fail if a Postgres that they start does not have this major version.
export TOOLWAY_POSTGRES_BIN="$prefix/bin" TOOLWAY_TEST_POSTGRES_VERSION="${version%.*}"
exec tests/run.sh --test e2e -- "${tests[@]}"
