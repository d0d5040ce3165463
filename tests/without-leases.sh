#!/usr/bin/env bash
# Shows that the fault-injection test can fail. It builds a copy of the program whose nodes never check that they still
# hold a lease, pauses those nodes, and succeeds only if the checker reports a violation.
set -euo pipefail
cd "$(dirname "$0")/.."

copy="$(mktemp -d)"
trap 'rm -rf "$copy"' EXIT
git ls-files -z | xargs -0 cp --parents --no-dereference --preserve=timestamps --target-directory "$copy"

# Applies a `sed` command to a file of the gateway, and fails if that changes nothing.
remove() {
    sed -i "$2" "$copy/core/gateway/src/$1"
    ! cmp -s {.,"$copy"}"/core/gateway/src/$1" || { echo "$1 has changed; update $0" >&2; exit 1; }
}
remove cluster/leases.rs 's/> Instant::now()$/& || true/'
remove calls/durable/store/queue.rs 's/\.as_ref() == Some(&lease.token)/& || true/'
remove calls/durable/store/finish.rs 's/OR new.lease_token = old.lease_token/OR true/'
remove runs/store/events.rs 's/AND lease_token = [$]6/AND (lease_token = \x246 OR true)/'

target="$(realpath "${CARGO_TARGET_DIR:-target}")"
# This setting must differ from the one in Cargo.toml. Cargo then keeps the broken crate's build apart from this tree's,
# and still shares the dependencies.
apart='profile.test.package.toolway-gateway.codegen-units=128'
# `--examples` gives the dependencies the features that they have in tests.
(cd "$copy" && CARGO_TARGET_DIR="$target" \
    cargo build --profile test --config "$apart" --workspace --bin toolway-under-test --examples)
mv "$target/debug/toolway-under-test" "$copy/broken"

TOOLWAY_BIN="$copy/broken" TOOLWAY_FAULT='Pause(Worker)' TOOLWAY_FAULTS="${TOOLWAY_FAULTS:-10}" \
    cargo test --workspace --test e2e faults:: 2>&1 | tee "$copy/output" || true
grep -q '^[0-9]* violations:' "$copy/output" || { echo "The checker has noticed nothing." >&2; exit 1; }
echo "The checker has noticed."
