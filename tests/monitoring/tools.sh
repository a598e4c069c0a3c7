#!/bin/bash
# Fetches Prometheus and promtool for the monitoring tests. It needs no root and starts no server.
set -euo pipefail
TOOLS=$(realpath -m "${CROSSDOCK_CACHE:-$HOME/.cache/crossdock}")/prometheus

usage="usage: tools.sh install|check
  install  fetch what is missing, and print the folder that holds both programs
  check    say in one line why this machine cannot have them, if so"

die() { echo "$*" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }

check() {
  [ -x "$TOOLS/bin/prometheus" ] || has micromamba || die "the monitoring tests need micromamba, to install Prometheus"
  [ -x "$TOOLS/bin/promtool" ] || has promtool || has apt-get || die "the monitoring tests need promtool, or apt-get to fetch it"
}

# Debian's Prometheus cannot discover pods, so it comes from conda-forge.
fetch_prometheus() {
  micromamba create -q -y -p "$TOOLS/conda" -c conda-forge --override-channels prometheus=2.34.0
  ln -sf ../conda/bin/prometheus "$TOOLS/bin/"
}

# conda-forge has no promtool. The package is only unpacked, since installing it would start a service.
fetch_promtool() (
  if has promtool; then exec ln -sf "$(command -v promtool)" "$TOOLS/bin/"; fi
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cd "$work"
  mkdir -p lists/partial
  own=(-qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
  apt-get "${own[@]}" update
  # Later releases give it a package of its own.
  apt-get "${own[@]}" download promtool 2>/dev/null || apt-get "${own[@]}" download prometheus
  dpkg-deb -x ./*.deb unpacked
  install unpacked/usr/bin/promtool "$TOOLS/bin/"
)

case ${1:-} in
  check) check ;;
  install)
    check
    mkdir -p "$TOOLS/bin"
    [ -x "$TOOLS/bin/prometheus" ] || fetch_prometheus >&2
    [ -x "$TOOLS/bin/promtool" ] || fetch_promtool >&2
    echo "$TOOLS/bin" ;;
  *) die "$usage" ;;
esac
