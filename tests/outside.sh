#!/usr/bin/env bash
# Installs pinned versions of the programs that the ignored tests need, checks the crates' licences, lints the code that
# is not Rust, and runs those tests. Arguments go to the test binary, so a name picks tests. `--install` stops after the
# installation.
#
# It needs Linux, micromamba, Python 3.11 or later, iproute2, PgBouncer, Chromium, jq and about 4 GB in
# TOOLWAY_TEST_PEERS.
set -euo pipefail
cd "$(dirname "$0")/.."

export TOOLWAY_TEST_PEERS="${TOOLWAY_TEST_PEERS:-${XDG_CACHE_HOME:-$HOME/.cache}/toolway-tests}"
peers="$TOOLWAY_TEST_PEERS"
conda_packages=(cargo-deny=0.19.0 'llama.cpp=9222=cpu*' nodejs=22.22.3 shellcheck)
old_python_packages=(fastmcp==3.4.18 mcp==1.30.0 mcp-atlassian==0.23.1)
export PATH="$peers/conda/bin:$peers/python/bin:$peers/node/node_modules/.bin:$PATH:/usr/sbin"

for program in micromamba python3 ip unshare pgbouncer chromium jq; do
    command -v "$program" >/dev/null || { echo "$0 needs $program; see docs/development.md" >&2; exit 1; }
done

# Runs a command unless it has already succeeded for the same pins.
once() {
    local stamp="$peers/$1.done" pins="$2"
    shift 2
    if [[ ! -f "$stamp" || "$(<"$stamp")" != "$pins" ]]; then
        "$@"
        printf '%s' "$pins" >"$stamp"
    fi
}

mkdir -p "$peers/node" "$peers/large-servers"
cp tests/peers/large-servers/package.json "$peers/large-servers"
rm -rf "$peers/node/"{console,source}
cp -r tests/peers/*.{js,json,ts} tests/peers/console "$peers/node"
mkdir "$peers/node/source" && cp -r api/console examples/chat "$peers/node/source"
[[ -d "$peers/python" ]] || python3 -m venv "$peers/python"
[[ -d "$peers/python-old" ]] || python3 -m venv "$peers/python-old"
once conda "${conda_packages[*]}" micromamba create --yes --quiet --prefix "$peers/conda" --channel conda-forge "${conda_packages[@]}"
once python "$(<tests/peers/requirements.txt)" "$peers/python/bin/pip" install --quiet --requirement tests/peers/requirements.txt
once python-old "${old_python_packages[*]}" "$peers/python-old/bin/pip" install --quiet "${old_python_packages[@]}"
once node "$(<tests/peers/package.json)" npm install --prefix "$peers/node" --no-audit --no-fund --loglevel=error
once large-servers "$(<tests/peers/large-servers/package.json)" \
    npm install --prefix "$peers/large-servers" --ignore-scripts --no-audit --no-fund --loglevel=error
once model "$(<tests/peers/model/to_gguf.py)" "$peers/python/bin/python" tests/peers/model/to_gguf.py "$peers/model.gguf"
[[ "${1:-}" != --install ]] || exit 0

cargo deny --all-features --log-level error check licenses sources
shellcheck .ci/run core/gateway/src/children/*.sh fuzz/*.sh tests/*.sh
ruff check --no-cache --line-length 120 examples tests
ruff format --no-cache --line-length 120 --check examples tests/peers
mypy --strict --cache-dir "$peers/mypy" tests/peers/model examples/support
prettier --log-level warn --print-width 120 --check api/console examples/chat tests/peers/console
# Generate the console's types from the OpenAPI description.
openapi-ts --silent --no-log-file --input ./openapi/toolway.json --output "$peers/node/api" --plugins @hey-api/typescript
(cd "$peers/node" && eslint ./*.{js,ts} console source && tsc)

# These tests keep a core busy each, so they get fewer threads than .cargo/config.toml gives the others.
export RUST_TEST_THREADS="${RUST_TEST_THREADS:-$(nproc)}"

# Some of these programs listen on every interface, so the tests get a network that has only loopback.
cargo test --workspace --test e2e --no-run
as_user=()
[[ $EUID == 0 ]] || as_user=(--map-current-user --keep-caps)
unshare --net "${as_user[@]}" sh -c 'ip link set lo up && exec "$@"' sh \
    cargo test --offline --workspace --test e2e -- --ignored "$@"
