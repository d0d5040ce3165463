#!/usr/bin/env bash
# Builds a release and measures it beside nginx. It needs Linux, and nginx, wrk, curl and redis-server on the PATH.
# Arguments pick parts: calls, credentials, memory, catalog, runs, hop, sessions, neighbour, failover, mcp, cli.
set -euo pipefail
cd "$(dirname "$0")/.."

for program in nginx wrk curl redis-server; do
    command -v "$program" >/dev/null || { echo "$0 needs $program: sudo apt install nginx-light wrk curl redis-server" >&2; exit 1; }
done
ulimit -n "$(ulimit -Hn)"
cargo build --release --workspace --bin toolway --bin bench --bin fixture
release="${CARGO_TARGET_DIR:-target}/release"
TOOLWAY_BIN="$release/toolway" exec "$release/bench" "$@"
