#!/bin/sh
# Ends the build of a prepared image, once cloud-init has finished. It reports by the host name,
# which is the one thing of its choosing that every token may ask the guest agent for.
set -eu
result=/run/cloud-init/result.json

report() {
  trap - EXIT
  sync
  printf %s "$1" >/proc/sys/kernel/hostname
  # With no agent nobody would hear of it.
  command -v qemu-ga >/dev/null || poweroff
  exit
}
trap 'report capve-failed-clean-up' EXIT

if ! tr -d ' \n' <"$result" | grep -qF '"errors":[]'; then
  report "capve-failed-$(grep -o "('[a-z_-]*'" "$result" | head -n 1 | tr -cd 'a-z_-' | cut -c 1-40)"
fi
# cloud-init only warns of a part that it cannot read.
if grep -qs 'Failed at merging in cloud config part' /var/log/cloud-init.log; then
  report capve-failed-parsing
fi
# After a reboot cloud-init has no errors, and runs neither the modules nor the commands again.
failures='Failed to install|Package (update|upgrade) failed|Running module .* failed'
if grep -Eqs "\[(WARNING|ERROR)\]: ($failures)" /var/log/cloud-init.log; then
  report capve-failed-first-boot
fi
[ -e /var/lib/capve/commands-succeeded ] || report capve-failed-runcmd

# Neither of these may write anything at the shutdown.
systemctl stop systemd-random-seed.service || true
journalctl --relinquish-var || true

cloud-init clean --logs --seed
rm -rf /var/lib/cloud/* /var/log/journal/*/ /var/lib/dhcp/*.leases /var/lib/NetworkManager/*.lease
rm -f /etc/ssh/ssh_host_* /var/lib/systemd/random-seed /var/lib/systemd/credential.secret
rm -f /etc/netplan/50-cloud-init.yaml /etc/network/interfaces.d/50-cloud-init* \
  /etc/systemd/network/10-cloud-init-* /etc/NetworkManager/system-connections/cloud-init-*
rm -f /var/lib/capve/commands-succeeded /var/lib/capve/finish-build.sh /var/cache/apt/archives/*.deb
# Storage servers tell their clients apart by these names.
rm -f /etc/nvme/hostnqn /etc/nvme/hostid
if [ -e /etc/iscsi/initiatorname.iscsi ]; then
  rm /etc/iscsi/initiatorname.iscsi
  [ ! -e /etc/debian_version ] || echo GenerateName=yes >/etc/iscsi/initiatorname.iscsi
fi
[ -L /var/lib/dbus/machine-id ] || rm -f /var/lib/dbus/machine-id
: >/etc/machine-id
report capve-prepared
