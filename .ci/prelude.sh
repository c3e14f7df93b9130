# What the scripts here start with.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
tools=${XDG_CACHE_HOME:-$HOME/.cache}/mlx5-umr-ci
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

step() { echo "== $(basename "$0") at ${SECONDS}s: $*"; }
fail() { echo "$(basename "$0"): $*" >&2; exit 1; }

# Installs Debian packages, unless they are all there.
debian() {
    [ "$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>&1 | sort -u)" = installed ] && return
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install --no-install-recommends "$@" >/dev/null
}

# Switches to the oldest Rust that Cargo.toml declares, from conda-forge, for x86-64 and aarch64.
use_oldest_rust() {
    local version
    version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    local prefix=$tools/rust-$version
    if [ ! -e "$prefix/complete" ]; then
        rm -rf "$prefix"
        micromamba create -qy -p "$prefix" -c conda-forge \
            "rust=$version" "rust-std-aarch64-unknown-linux-gnu=$version"
        touch "$prefix/complete"
    fi
    export PATH=$prefix/bin:$PATH CARGO_TARGET_DIR=$target/oldest-rust
    export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=gcc
    [[ $(rustc --version) = "rustc $version."* ]] || fail "$(rustc --version) is not $version"
}

# Builds the preload library, and names it in `preload`.
build_preload() {
    debian ibverbs-providers
    cargo build -q --locked -p mlx5-umr-preload
    preload=$target/debug/libmlx5_umr_preload.so
}
