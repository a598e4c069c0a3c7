# Settings and helpers of the scripts that run on the host.
set -euo pipefail
GUEST=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
CACHE=${CROSSDOCK_CACHE:-$HOME/.cache/crossdock}/guest
TREE=$CACHE/tree
TREE_LIBS=$TREE/usr/lib/x86_64-linux-gnu:$TREE/lib/x86_64-linux-gnu

die() { echo "$*" >&2; exit 1; }
