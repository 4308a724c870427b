#!/bin/sh
# Usage: set-node-ip.sh ENDPOINT FLAGS_FILE
# Gives the kubelet the machine's own address before each start. Left to itself it takes the first on
# the default route's NIC, which may be the endpoint's while kube-vip has that here.
set -eu
endpoint=$1
flags=$2
# A node-ip that kubeadm has written is the user's, and stays.
if [ ! -f "$flags" ] || grep -q -e --node-ip= "$flags"; then
  exit 0
fi

for family in -4 -6; do
  nic=$(ip -o "$family" route show default | sed -n 's/.* dev \([^ ]*\).*/\1/p' | head -n 1)
  [ -n "$nic" ] || continue
  # The endpoint may be a name. kube-vip's address has the longest prefix, so that comes last.
  address=$(ip -o "$family" address show dev "$nic" scope global | awk '{ print $4 }' |
    sort -s -t / -k 2,2n | cut -d / -f 1 | grep -Fxv "$endpoint" | head -n 1)
  if [ -n "$address" ]; then
    exec sed -Ei "s/^(KUBELET_KUBEADM_ARGS=\")(--node-ip [^ ]+ )?/\1--node-ip $address /" "$flags"
  fi
done
