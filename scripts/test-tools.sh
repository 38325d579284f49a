#!/usr/bin/env bash
# Programs that some tests need. A test whose program is missing skips, and says so.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

if [ ! -x .tools/conda/bin/helm ] && command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$PWD/.tools/conda" --channel conda-forge \
        actionlint docker-compose etcd kubernetes-client kubernetes-helm kubernetes-server \
        || echo "warning: Helm and the other tools could not be installed" >&2
fi

missing=()
command -v chromium >/dev/null || command -v google-chrome >/dev/null || missing+=(chromium)
command -v systemd-analyze >/dev/null || missing+=(systemd)
if [ "$(uname -m)" = x86_64 ]; then  # for the Arm kernels
    command -v qemu-aarch64 >/dev/null || missing+=(qemu-user)
    command -v aarch64-linux-gnu-g++ >/dev/null || missing+=(g++-aarch64-linux-gnu)
fi
if [ ${#missing[@]} -gt 0 ] && [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    { apt-get update -qq && apt-get install -y -qq --no-install-recommends "${missing[@]}"; } \
        >/dev/null || echo "warning: ${missing[*]} could not be installed" >&2
fi

# conda-forge has no promtool. Debian's Prometheus is only unpacked, since installing it would
# start a server. Newer releases have promtool in a package of its own.
if [ ! -x .tools/bin/promtool ] && ! command -v promtool >/dev/null; then
    mkdir -p .tools/bin
    scratch=$(mktemp -d)
    (
        cd "$scratch" || exit
        apt-cache show prometheus || apt-get update -qq
        apt-get download -qq promtool || apt-get download -qq prometheus
        dpkg-deb --extract ./*.deb .
    ) >/dev/null 2>&1
    mv "$scratch/usr/bin/promtool" .tools/bin 2>/dev/null ||
        echo "warning: promtool could not be installed" >&2
    rm -rf "$scratch"
fi
