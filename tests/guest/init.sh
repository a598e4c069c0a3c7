#!/bin/busybox sh
# The guest's first process. Each function check_* in checks/*.sh runs in a shell of its own, with `set -e`.
/bin/busybox --install -s /bin
export PATH=/usr/bin:/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup /sys/fs/cgroup
chmod 1777 /tmp
dmesg -n 1

modprobe -a $(cat /etc/modules)
# busybox's shell prefers its own applets, so the full programs are named in full.
/usr/bin/ip link set lo up
/usr/bin/ip link add eth0 type veth peer name eth1
/usr/bin/ip address add 10.80.0.1/24 dev eth0
/usr/bin/ip link set eth0 up
/usr/bin/ip link set eth1 up
rdma link add rxe0 type rxe netdev eth0
chmod 666 /dev/infiniband/uverbs*

passed=0 failed=0
for file in /checks/*.sh; do
  for name in $(sed -n 's/^check_\([a-z0-9_]*\)() {$/\1/p' "$file"); do
    title="$(basename "$file" .sh): $name"
    echo "$title" | grep -qEf /etc/only || continue
    cd "$(mktemp -d)" && chmod 777 .
    if timeout 300 sh -e -c ". /helpers.sh; . $file; check_$name" >/tmp/log 2>&1; then
      passed=$((passed + 1))
      echo "ok    $title"
    else
      failed=$((failed + 1))
      echo "FAIL  $title"
      tail -n 60 output 2>/dev/null | cat - /tmp/log | sed 's/^/      /'
    fi
  done
done
echo "tally: $passed passed, $failed failed"
poweroff -f
