#!/usr/bin/env bash
# Installs the program outside this tree in two ways: with `cargo install --git`, and from the crates that `cargo
# package` makes. It then deletes the sources and checks that each copy works. It uses the tracked files as they are
# now.
#
# The builds are unoptimised and share this tree's target folder, so the dependencies are compiled once for both.
set -euo pipefail
cd "$(dirname "$0")/.."

target="$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")"
work="$(mktemp -d)"
trap 'jobs -p | xargs --no-run-if-empty kill; wait; rm -rf "$work"' EXIT
mkdir "$work"/{repository,crates,cargo}
git ls-files -z | xargs -0 cp --parents --no-dereference --target-directory "$work/repository"
cd "$work"
git -C repository init --quiet
git -C repository add --all
git -C repository -c user.name=test -c user.email=test@localhost commit --quiet --message "This tree"

# A temporary Cargo home lets Cargo's clone be deleted with the sources. It shares the user's settings and downloads.
for shared in config.toml registry; do
    [[ ! -e "${CARGO_HOME:-$HOME/.cargo}/$shared" ]] || ln -s "${CARGO_HOME:-$HOME/.cargo}/$shared" cargo
done
install() {
    CARGO_HOME="$work/cargo" cargo install --quiet --debug --target-dir "$target" "$@"
}
install --root from-git --locked --git "file://$work/repository" toolway

(cd repository && cargo package --quiet --workspace --exclude toolway-tests --exclude toolway-fuzz --no-verify --target-dir ../packaged)
# These patches stand in for a registry that has the crates.
patches=()
for crate in packaged/package/toolway*.crate; do
    tar --extract --file "$crate" --directory crates
    name="$(basename "${crate%-*}")" folder="$work/crates/$(basename "$crate" .crate)"
    if [[ $name == toolway ]]; then program="$folder"; else patches+=(--config "patch.crates-io.$name.path='$folder'"); fi
done
install --root from-crates --locked --path "$program" "${patches[@]}"
rm -rf repository packaged crates cargo

for way in from-git from-crates; do
    export TOOLWAY_HOME="$work/$way/home" no_proxy='*'
    mkfifo "$way/output"
    "$way/bin/toolway" dev --listen 127.0.0.1:0 >"$way/output" &
    exec 3<"$way/output"
    url="$(sed -n 's|^Toolway is running at \([^,]*\),.*|\1|p; /Ctrl-C/q' <&3)"
    has() { grep --quiet --fixed-strings "$1" <<<"$2" || { echo "$way: no $1 in ${2:0:500}" >&2; exit 1; }; }
    has '"42"' "$("$way/bin/toolway" call demo calculate --operation multiply --x 6 --y 7)"
    has 'console/main.js' "$(curl --silent "$url/console")"
    has 'openShell' "$(curl --silent "$url/console/main.js")"
    has 'SwaggerUIBundle' "$(curl --silent "$url/docs/swagger-ui-bundle.js")"
    has '/v1/runs' "$(curl --silent "$url/openapi.json")"
    kill "$!" && wait "$!"
    echo "$way: it works"
done
