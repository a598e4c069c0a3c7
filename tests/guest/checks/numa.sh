# Where pool pages really are, and whether status and metrics say so. CPU n is on node n; node 1 has 384 MiB.

REPORT='crossdock status; wget -qO- $CROSSDOCK_METRICS_URL | grep ^crossdock_pool_placement'

# ranks CPUS ARGUMENT...: runs numa_check on those CPUs, in which $RANK may appear.
ranks() {
  cpus=$1
  shift
  crossdock run -f group.yaml -- sh -c "exec taskset -c $cpus numa_check \"\$@\"" sh "$@" -- sh -c "$REPORT"
}

# reports NODE OUTCOME
reports() {
  says "memory on NUMA node $1 \($2\)"
  says '^crossdock_pool_placement' "numa_node=\"$1\"" "outcome=\"$2\"" ' 1$'
}

both_pools_are_on_their_nodes() {
  for node in 0 1; do
    for rank in 0 1; do says "^rank $rank, pool $node: of 2048 pages, 2048 on node $node$"; done
    reports $node "$1"
  done
}

check_mbind_places_each_pool() {
  for policy in Preferred Required; do
    group 2 "memory: {numaPolicy: $policy}"
    # Each rank runs on one node, so the other's pages cannot be there by luck.
    succeeds ranks '$RANK' 0 1
    both_pools_are_on_their_nodes bound
    never_says first_touch
  done
}

check_first_touch_places_each_pool_under_seccomp() {
  for policy in Preferred Required; do
    group 2 "memory: {numaPolicy: $policy}"
    succeeds ranks 0,1 --seccomp 0 1
    both_pools_are_on_their_nodes first_touch
    never_says bound
  done
}

check_the_default_pool_is_on_the_ranks_own_node() {
  group 2
  for seccomp in '' --seccomp; do
    succeeds ranks '$RANK' $seccomp
    for rank in 0 1; do says "^rank $rank, default pool: of 512 pages, 512 on node $rank$"; done
  done
}

check_without_mbind_or_the_nodes_cpus_preferred_says_unknown() {
  group 1
  fails ranks 0 --seccomp 1
  says '^rank 0, pool 1: of 2048 pages, 2048 on node 0$'
  reports unknown unknown
  never_says 'numa_node="1"'
}

check_without_mbind_or_the_nodes_cpus_required_fails() {
  group 1 'memory: {numaPolicy: Required}'
  fails ranks 0 --seccomp 1
  says 'numaPolicy is Required' 'NUMA node 1' 'mbind failed'
}

check_a_full_node_under_preferred_spills_and_says_unknown() {
  group 1
  fails ranks 0,1 --size 400Mi 1
  says '^rank 0, pool 1: .* on node 0, .* on node 1$'
  reports unknown unknown
}

check_a_full_node_under_required_is_an_error_and_not_a_kill() {
  group 1 'memory: {numaPolicy: Required}'
  for seccomp in '' --seccomp; do
    fails ranks 0,1 $seccomp --size 400Mi 1
    says 'numaPolicy is Required' 'NUMA node 1' 'available'
  done
}

check_disabled_leaves_pages_where_they_are_touched() {
  group 1 'memory: {numaPolicy: Disabled}'
  fails ranks 0 1
  says '^rank 0, pool 1: of 2048 pages, 2048 on node 0$'
  says '^crossdock_pool_placement' 'outcome="disabled"'
}

check_a_cpuset_moves_the_default_and_refuses_its_missing_node() {
  echo +cpuset >/sys/fs/cgroup/cgroup.subtree_control
  mkdir /sys/fs/cgroup/node0
  echo 0 >/sys/fs/cgroup/node0/cpuset.mems
  echo $$ >/sys/fs/cgroup/node0/cgroup.procs
  group 1 'memory: {numaPolicy: Required}'
  succeeds ranks 1
  says '^rank 0, default pool: of 256 pages, 256 on node 0$'
  reports 0 bound
  fails ranks 1 1
  says "NUMA node 1 is outside this container's cpuset"
}
