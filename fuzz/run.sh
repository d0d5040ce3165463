#!/usr/bin/env bash
# Runs each fuzz target for some seconds, 60 by default. It needs `cargo install cargo-fuzz` and a C++ compiler.
# Further arguments go to `cargo fuzz run`. An input that fails is kept in fuzz/artifacts.
set -euo pipefail
cd "$(dirname "$0")"

seconds="${1:-60}"
for seeds in seeds/*.txt; do
    target="$(basename "$seeds" .txt)"
    mkdir -p "corpus/$target"
    split -l 1 "$seeds" "corpus/$target/seed-"
    # The parsers have no unsafe code, and a sanitizer would need a nightly compiler.
    cargo fuzz run --sanitizer none --features libfuzzer "${@:2}" "$target" -- -max_total_time="$seconds" -timeout=10
done
