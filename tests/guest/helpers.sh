# What checks share. Each runs in an empty directory, in the guest.

fail() { echo "$*" >&2; exit 1; }

# group SIZE [SPEC]: writes group.yaml. SPEC is more of the spec, such as 'transport: Tcp'.
group() {
  cat >group.yaml <<YAML
apiVersion: crossdock.dev/v1alpha1
kind: CommunicatorGroup
metadata: {name: guest}
spec: {groupKey: 1, size: $1, heartbeatTimeout: 2m${2:+, $2}}
YAML
}

# These two run a command, and leave all that it printed in the file `output`.
succeeds() { "$@" >output 2>&1 || fail "it failed with status $?: $*"; }
fails() { if "$@" >output 2>&1; then fail "it should have failed: $*"; fi; }

# says PATTERN...: some line of the output matches them all.
says() {
  lines=$(cat output)
  for pattern; do lines=$(echo "$lines" | grep -E -- "$pattern") || fail "no line matches: $*"; done
}

never_says() { if grep -E -- "$1" output; then fail "no line should match: $1"; fi; }
