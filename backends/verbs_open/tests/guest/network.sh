#!/bin/sh
# Two Soft-RoCE devices on the ends of one veth cable. Queues of one device talk inside the driver; between the
# two devices there are RoCE v2 packets, which a test can cut off.
set -e
ip link set lo up
ip link add wire0 address 02:00:00:00:00:01 mtu 4200 type veth peer wire1 address 02:00:00:00:00:02 mtu 4200

for n in 0 1; do
    # rxe knows only the first network namespace, so both addresses are local. These settings and the rules below
    # send packets over the cable all the same.
    echo 1 > /proc/sys/net/ipv4/conf/wire$n/accept_local
    echo 0 > /proc/sys/net/ipv6/conf/wire$n/accept_dad
    echo 1 > /proc/sys/net/ipv6/conf/wire$n/keep_addr_on_down
    ip -batch - <<END
address add 192.0.2.$((n + 1))/24 dev wire$n
address add 2001:db8::$((n + 1))/64 dev wire$n
link set wire$n up
END
    ip -6 rule add priority 1 oif wire$n lookup main
    rdma link add rxe$n type rxe netdev wire$n
done

# Makes room for rules that come before local delivery.
for family in -4 -6; do
    ip $family rule add priority 2 lookup local
    ip $family rule delete priority 0
done
