#!/bin/busybox sh
# The first process of the guest that rdma_guest.py boots. Its end stops the guest.
# shellcheck shell=dash
set -eu
trap 'poweroff -f' EXIT
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mkdir /dev/shm
ulimit -l unlimited
for module in /modules/*.ko; do insmod "$module"; done
ip link set lo up
[ -e /sys/class/net/dummy0 ] || ip link add dummy0 type dummy
ip address add 10.70.0.1/24 dev dummy0
ip link set dummy0 mtu 9000 up
rdma link add rxe0 type rxe netdev dummy0
export UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=rxe0:1 UCX_IB_GID_INDEX=0

packets() { cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts; }

# counted LEAST MOST COMMAND...: the command must pass, and the card send so many packets meanwhile.
counted() {
  local least="$1" most="$2" before
  shift 2
  before=$(packets)
  "$@"
  local sent=$(($(packets) - before))
  echo "verbs sent $sent packets; $least to $most were expected"
  [ "$sent" -ge "$least" ] || exit 1
  [ "$sent" -le "$most" ] || exit 1
}

bench() {
  farstep bench --servers 127.0.0.1:7070 --timeout 60 --size 4MiB --rounds 1 --transport "$1" \
    >/tmp/report
  cat /tmp/report
  grep -qF "$2" /tmp/report
}

farstep serve --ucx --memory 1GiB >/tmp/ready &
server=$!
until [ -s /tmp/ready ]; do
  kill -0 "$server"
  sleep 1
done
counted 0 0 bench grpc ' grpc '
# The weights are seeded, and pushed and pulled twice: 20 MiB, in packets of 4 KiB.
counted 5120 7680 bench ucx ' ucx rc_verbs/rxe0:1 '
kill "$server"

# The suites take UCX_TLS as it is given.
counted 3000 1000000 server_test --gtest_brief=1 --gtest_filter='ConformanceTest.*/UcxTcp:*LeavesAtAnyStage*'
counted 3000 1000000 client_test --gtest_brief=1 \
  --gtest_filter='DeltasTest.ADelta*/UcxTcp:FaultsTest.*Lost*/UcxTcp'
echo "RDMA TEST PASSED"
