#!/usr/bin/env bash
# Runs `cargo test --workspace` with the given arguments, after installing the programs that the tests lack.
#
# It uses apt as root or where sudo needs no password, then Homebrew, then micromamba, and then sudo with a password.
# micromamba installs into TOOLWAY_TEST_PEERS, which by default is `toolway-tests` in the cache folder.
set -euo pipefail
cd "$(dirname "$0")/.."

cache="${XDG_CACHE_HOME:-$HOME/.cache}"
# Under root, Postgres runs as `nobody`, who cannot enter root's home.
((EUID != 0)) || cache=/var/cache
prefix="${TOOLWAY_TEST_PEERS:-$cache/toolway-tests}/programs"
export PATH="$PATH:$prefix/bin"

# Each program, with its package on Debian, in Homebrew and on conda-forge.
needs=(
    'postgres postgresql postgresql@17 postgresql'
    'redis-server redis-server redis redis-server'
    'cc build-essential gcc c-compiler'
    'curl curl curl curl'
    'gzip gzip gzip gzip'
    'ps procps - procps-ng'
)

has() { command -v "$1" >/dev/null; }

# Looks for Postgres 15 or later, in the same places as `toolway dev`.
has_postgres() {
    local bin folders=("${TOOLWAY_POSTGRES_BIN:-}")
    if [[ -z "${TOOLWAY_POSTGRES_BIN:-}" ]]; then
        IFS=: read -ra folders <<<"$PATH"
        folders+=(/usr/{lib/postgresql,libexec,local/opt,.}/*{/bin,} /opt/homebrew/opt/*/bin)
        folders+=(/Applications/Postgres.app/Contents/Versions/*/bin)
    fi
    for bin in "${folders[@]}"; do
        if [[ -x "$bin/initdb" && -x "$bin/psql" && "$("$bin/postgres" --version)" =~ [0-9]+ ]]; then
            ((BASH_REMATCH[0] < 15)) || return 0
        fi
    done
    return 1
}

# Fills `missing` with programs, and the other three lists with their packages.
find_missing() {
    local need program debian homebrew conda
    missing=() for_apt=() for_brew=() for_conda=()
    for need in "${needs[@]}"; do
        read -r program debian homebrew conda <<<"$need"
        if [[ $program == postgres ]]; then has_postgres && continue; else has "$program" && continue; fi
        missing+=("$program") for_apt+=("$debian") for_brew+=("$homebrew") for_conda+=("$conda")
    done
}

# Installs the missing packages. The arguments are the command that grants root, such as `sudo`, if one is needed.
install_with_apt() {
    "$@" apt-get update -qq
    "$@" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${for_apt[@]}"
}

install_missing() {
    echo "Installing what the tests need: ${missing[*]}" >&2
    if has apt-get && ((EUID == 0)); then
        install_with_apt env
    elif has apt-get && has sudo && sudo -n true 2>/dev/null; then
        install_with_apt sudo
    elif has brew; then
        brew install "${for_brew[@]}"
    elif has micromamba; then
        local action=create
        [[ ! -d "$prefix/conda-meta" ]] || action=install
        micromamba "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${for_conda[@]}"
    elif has apt-get && has sudo && [[ -t 0 ]]; then
        install_with_apt sudo
    fi
}

has cargo || { echo "$0 needs Rust; https://rustup.rs has its installer" >&2; exit 1; }
find_missing
if ((${#missing[@]})); then
    install_missing
    find_missing
fi
if ((${#missing[@]})); then
    echo "$0 could not install: ${missing[*]}. Postgres has to be version 15 or later." >&2
    echo "On Debian the packages are: ${for_apt[*]}" >&2
    exit 1
fi
exec cargo test --workspace "$@"
