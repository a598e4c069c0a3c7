# `transport: Rdma` on soft-RoCE. The NIC's own counters and the kernel's lists are the witnesses.

packets() { cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts; }
has_sent_more_than() { [ "$(packets)" -gt "$1" ]; }

as_user_with_memlock() {
  (ulimit -l "$1" && shift && exec /usr/bin/setpriv --reuid=1000 --regid=1000 --clear-groups "$@")
}

# bench RANKS KIB BUFFERS SPLITS [WRAPPER...]: it checks every byte itself.
bench() {
  ranks=$1 kib=$2 options="--sizes $2Ki --buffers $3 --splits $4" before=$(packets)
  shift 4
  group "$ranks" "transport: Rdma${memory:+, memory: $memory}"
  succeeds "$@" crossdock run -f group.yaml -- crossdock bench --json --seconds 0 $options
  jq -e "[.results[].ranks[].transports - [\"self\"]] == [range($ranks) | [\"rdma\"]]" output ||
    fail "not every rank reports rdma alone"
  # Each call moves about one input's worth between ranks, or more, and a packet here carries at most 1 KiB.
  has_sent_more_than $((before + $(jq '.results[0].calls' output) * kib / 2)) || fail "the NIC sent too little"
}

check_pool_buffers() {
  bench 3 512 pool uneven
}

check_mixed_buffers() {
  # Each block takes three staging chunks, so the first is used again.
  bench 2 4200 mixed equal
}

check_plain_buffers() {
  # The limit leaves each peer a landing of 170 KiB, so blocks take one, two or three loads.
  memory='{hostLimit: 4Mi}'
  bench 3 800 plain uneven
  memory=
}

check_each_nodes_region_is_registered_once() {
  group 2 'transport: Rdma'
  succeeds crossdock run -f group.yaml -- numa_check --size 1Mi 0 1 -- sh -c \
    'rdma resource show mr; wget -qO- $CROSSDOCK_METRICS_URL | grep ^crossdock_sent_bytes'
  says 'peer="1"' 'transport="rdma"' ' 1048576$'
  [ "$(grep -c ' mrlen ' output)" = 4 ] || fail "two ranks with a region on each of two nodes make four registrations"
}

check_a_killed_peer_is_named_and_leaves_nothing_on_the_nic() {
  group 3 'transport: Rdma'
  before=$(packets)
  crossdock run -f group.yaml -- sh -c 'echo $$ >pid-$RANK; exec crossdock bench --sizes 1Mi --seconds 1000' >output 2>&1 &
  until has_sent_more_than $((before + 5000)); do kill -0 $! && sleep 0.1 || fail "it ended by itself"; done
  kill -KILL "$(cat pid-1)"
  if wait $!; then fail "run should have failed"; fi
  [ "$(grep -c '^crossdock: .*rank 1 died' output)" = 2 ] || fail "both survivors should name rank 1"
  never_says 'still running'
  rdma resource show mr >output
  rdma resource show qp >>output
  never_says 'mrlen|type RC'
}

check_a_user_with_enough_memlock_needs_no_privilege() {
  bench 2 512 pool uneven as_user_with_memlock 262144
}

check_a_small_memlock_limit_fails_with_the_reason() {
  group 2 'transport: Rdma'
  fails as_user_with_memlock 64 crossdock run -f group.yaml -- crossdock bench --sizes 1Mi
  says 'transport is Rdma' 'memlock limit is 64 KiB'
}

check_without_a_nic_it_fails_with_the_reason() {
  rdma link delete rxe0
  trap 'rdma link add rxe0 type rxe netdev eth0; chmod 666 /dev/infiniband/uverbs*' EXIT
  group 2 'transport: Rdma'
  fails crossdock run -f group.yaml -- crossdock bench --sizes 1Mi
  says 'transport is Rdma' 'no RDMA NIC'
}
