#!/bin/sh
# Usage: mount-disk.sh SERIAL FILESYSTEM MOUNT_POINT
# Mounts a data disk, now and at every boot. Only a blank disk is formatted.
set -eu
serial=$1
filesystem=$2
mount_point=$3

udevadm settle
device=$(lsblk -dnpo NAME,SERIAL | awk -v serial="$serial" '$2 == serial { print $1 }')
if [ -z "$device" ]; then
  echo "capve: no disk has the serial number $serial" >&2
  exit 1
fi

mkdir -p "$mount_point"
signatures=$(wipefs "$device")
if [ -z "$signatures" ]; then
  "mkfs.$filesystem" -q "$device"
  staging=$(mktemp -d)
  mount "$device" "$staging"
  # kubeadm refuses a folder for etcd that is not empty.
  rm -df "$staging/lost+found"
  cp -a "$mount_point/." "$staging"
  umount "$staging"
  rmdir "$staging"
fi

uuid=$(blkid -p -o value -s UUID "$device") || true
if [ -z "$uuid" ]; then
  echo "capve: $device is not blank, and has no file system to mount" >&2
  exit 1
fi
if ! findmnt --fstab "$mount_point" >/dev/null; then
  echo "UUID=$uuid $mount_point auto defaults,x-systemd.growfs 0 2" >>/etc/fstab
fi
mountpoint -q "$mount_point" || mount "$device" "$mount_point"
