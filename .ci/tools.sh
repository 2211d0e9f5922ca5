# shellcheck shell=bash
# Installs the tools of the scripts beside it, once for each list of versions. Source it from the root.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/braid-ci

# Nothing is built twice, so the state that a rebuild would start from only costs time.
export CARGO_INCREMENTAL=0

# A suite ends early if it is given --install (after Debian's packages) or --build (before its checks).
stage=${1-}
stop_if() { [[ $stage != "$1" ]] || exit 0; }

# One failed download should not fail a run.
retry() { "$@" || { sleep 10 && "$@"; } || { sleep 30 && "$@"; }; }

# The tests start their own servers. Debian's packages start theirs unless this policy forbids it.
without_services() (
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy ]]; then
        trap 'rm "$policy"' EXIT
        install /dev/stdin "$policy" <<<$'#!/bin/sh\nexit 101'
    fi
    DEBIAN_FRONTEND=noninteractive "$@"
)

debian() {
    local installed
    installed=$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed || true)
    if ((installed < $#)); then
        retry apt-get update -qq
        without_services retry apt-get install -qq -y --no-install-recommends "$@" >/dev/null
    fi
}

# Sets $prefix to the folder for these packages, and succeeds if they are already in it.
cached() {
    prefix=$tools/$(echo "$*" | sha256sum | cut -c-12)
    [[ -e $prefix/.complete ]]
}

create_conda_prefix() { rm -rf "$prefix" && micromamba create -q -y -p "$prefix" -c conda-forge "$@"; }

# Leaves the folder that holds these conda-forge packages in $prefix.
conda_forge() {
    cached "$@" || { retry create_conda_prefix "$@" && touch "$prefix/.complete"; }
}

# A program from crates.io. It runs for seconds, so optimising it would take longer than it saves.
use_crate() {
    if ! cached "$@"; then
        retry cargo install --quiet --locked --force --root "$prefix" --debug --config profile.dev.debug=false \
            --config 'profile.dev.package."*".opt-level=0' "$1@$2"
        touch "$prefix/.complete"
    fi
    PATH=$prefix/bin:$PATH
}

use_python_tools() {
    local packages=(ruff==0.17.8 mypy==2.5.0 pytest==9.2.0 wheel==0.48.0 pyyaml==6.0.5
        cargo-zigbuild==0.24.0 ziglang==0.15.2)
    if ! cached "$(python3 -V)" "${packages[@]}"; then
        python3 -c 'import ensurepip' 2>/dev/null || debian python3-venv
        python3 -m venv --clear "$prefix"
        retry "$prefix/bin/pip" install -q "${packages[@]}"
        touch "$prefix/.complete"
    fi
    PATH=$prefix/bin:$PATH
}

install_release_packages() { debian gcc libc6-dev binutils dpkg gcc-aarch64-linux-gnu libc6-dev-arm64-cross; }

# The oldest Rust that Braid supports, with both standard libraries, and all else that a release needs.
use_release_tools() {
    conda_forge rust=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0
    PATH=$prefix/bin:$PATH
    use_python_tools
    # Packages are built four times over, and no check of them depends on the command's speed.
    # Cargo.toml keeps the plugin optimised.
    export CARGO_PROFILE_RELEASE_OPT_LEVEL=0
}

# Leaves PyTorch's folder in $prefix.
use_pytorch() { conda_forge 'pytorch=2.8.0=cpu_generic*' python=3.11 numpy; }

use_referee_tools() { debian gcc libc6-dev binutils iproute2 nftables; }

# Fills the referee's cache with these releases of NCCL, which the command's tests use too.
fetch_nccl() {
    PYTHONPATH=nccl-tests/referee retry python3 -c 'import sys, drivers; list(map(drivers.libnccl, sys.argv[1:]))' "$@"
}

# Runs one program of integration tests. Naming only its package would rebuild the dependencies with
# fewer features.
test_program() { CI=true cargo test --locked --workspace --test "$1" -- "${@:2}"; }
