#!/usr/bin/env bash
# Installs pinned tools, lints what is in deploy/, and runs the tests in tests/deploy. Arguments go to pytest, so
# `-k NAME` picks tests. TOOLWAY_BIN names a build to use in place of this tree's. `--install` only installs.
#
# It needs Linux, micromamba, iproute2, util-linux, Postgres's programs, Redis, Prometheus and about 1.2 GB in
# TOOLWAY_TEST_PEERS.
set -euo pipefail
cd "$(dirname "$0")/.."

tools="${TOOLWAY_TEST_PEERS:-${XDG_CACHE_HOME:-$HOME/.cache}/toolway-tests}/deploy"
conda_packages=(
    bubblewrap=0.11.1 docker-compose=5.5.1 etcd=3.4.16 kubernetes-client=1.34.3 kubernetes-helm=4.2.0
    kubernetes-server=1.34.3 pytest=9.1.1 python=3.12 pyyaml=6.0.3 shellcheck tini=0.19.0
)

for program in micromamba ip nsenter setpriv unshare prometheus promtool redis-server; do
    command -v "$program" >/dev/null || { echo "$0 needs $program; see docs/deployment.md" >&2; exit 1; }
done
if [[ ! -f "$tools.done" || "$(<"$tools.done")" != "${conda_packages[*]}" ]]; then
    micromamba create --yes --quiet --prefix "$tools" --channel conda-forge "${conda_packages[@]}"
    printf '%s' "${conda_packages[*]}" >"$tools.done"
fi
[[ "${1:-}" != --install ]] || exit 0

if [[ -z "${TOOLWAY_BIN:-}" ]]; then
    # `cargo build` would choose other features, and compile everything again.
    cargo test --workspace --test e2e --no-run
    TOOLWAY_BIN="${CARGO_TARGET_DIR:-target}/debug/toolway-under-test"
fi
TOOLWAY_BIN="$(realpath --canonicalize-existing "$TOOLWAY_BIN")"
export TOOLWAY_BIN PATH="$tools/bin:$PATH"

helm lint --quiet --strict deploy/helm/toolway --values tests/deploy/values/least.yaml
helm lint --quiet --strict deploy/helm/toolway --values tests/deploy/values/everything.yaml
promtool check rules deploy/alerts.yaml
promtool test rules tests/deploy/alerts.yaml

# The tests listen on fixed ports and make interfaces, so they get a network of their own, with no way out.
as_user=()
[[ $EUID == 0 ]] || as_user=(--map-current-user --keep-caps)
unshare --net "${as_user[@]}" sh -c 'ip link set lo up && exec "$@"' sh \
    python -B -m pytest --quiet -p no:cacheprovider tests/deploy "$@"
