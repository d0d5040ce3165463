# shellcheck shell=sh
# Removes the folder $1. A child can leave folders that are read-only, or nested too deeply for a recursive function.
rm -rf -- "$1" || {
    [ ! -L "$1" ] && chmod -R u+rwx -- "$1"
    rm -rf -- "$1"
}
