#!/usr/bin/env bash
# Builds a release and measures it beside nginx, mcp-proxy, mcpo and release 0.1.0. Arguments select benchmarks, which
# docs/performance.md lists.
#
# It needs Linux, Python 3.11 or later, and on Debian as root installs the system packages that it lacks. The other
# gateways are installed once, into TOOLWAY_TEST_PEERS.
set -euo pipefail
cd "$(dirname "$0")/.."

peers="${TOOLWAY_TEST_PEERS:-${XDG_CACHE_HOME:-$HOME/.cache}/toolway-tests}"
proxy="$peers/mcp-proxy-0.6.0" mcpo="$peers/mcpo-0.0.20"
export PATH="$proxy/bin:$PATH:/usr/sbin:$mcpo/bin"

missing=()
compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || command -v initdb >/dev/null || missing+=(postgresql)
for need in curl:curl nginx:nginx-light redis-server:redis-server wrk:wrk; do
    command -v "${need%:*}" >/dev/null || missing+=("${need#*:}")
done
if ((${#missing[@]})); then
    [[ $EUID == 0 ]] || { echo "$0 needs more programs: sudo apt install ${missing[*]}" >&2; exit 1; }
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

if (($# == 0)) || [[ " $* " == *" calls "* || " $* " == *" stdio "* ]]; then
    [[ -x "$proxy/bin/mcp-proxy" ]] || cargo install mcp-proxy --version 0.6.0 --locked --no-default-features --root "$proxy"
    # mcpo does not start with later versions of these two.
    [[ -x "$mcpo/bin/mcpo" ]] || { python3 -m venv "$mcpo" && "$mcpo/bin/pip" install --quiet mcpo==0.0.20 mcp==1.30.0 fastapi==0.135.4; }
fi

export TOOLWAY_RELEASED_BIN="$peers/toolway-0.1.0/toolway"
if [[ ! -x "$TOOLWAY_RELEASED_BIN" ]] && { (($# == 0)) || [[ " $* " =~ \ (calls|durable|latency|tenants)\  ]]; }; then
    source="$(mktemp -d)"
    git archive 34145ec3f42fc5912b67519ed7c244a8723abe61 | tar -x -C "$source"
    (cd "$source" && CARGO_TARGET_DIR=target cargo build --release --locked --bin toolway)
    install -D "$source/target/release/toolway" "$TOOLWAY_RELEASED_BIN"
    rm -rf "$source"
fi

ulimit -n "$(ulimit -Hn)"
# The program is built on its own, as it ships. With the benchmark it would get the features of the tests' dependencies.
cargo build --release
cargo build --profile load --package toolway-tests --bin bench --bin fixture
target="${CARGO_TARGET_DIR:-target}"
TOOLWAY_BIN="$target/release/toolway" TOOLWAY_BENCH_CHART="$target/performance.svg" exec "$target/load/bench" "$@"
