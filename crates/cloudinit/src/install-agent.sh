#!/bin/sh
# Installs and starts the QEMU guest agent, which tells CAPVE the machine's addresses.
# The machine works without it, so this gives up after a while and never fails the boot.

# The cluster templates set up their HTTP proxy there.
# shellcheck source=/dev/null
[ ! -f /etc/capve/settings.sh ] || . /etc/capve/settings.sh

install_agent() {
  if command -v apt-get >/dev/null; then
    export DEBIAN_FRONTEND=noninteractive
    # Only the network steps have a time limit: an interrupted dpkg would break later installs.
    timeout 60 apt-get -q update
    timeout 60 apt-get -qy -o DPkg::Lock::Timeout=30 install --download-only qemu-guest-agent &&
      apt-get -qy -o DPkg::Lock::Timeout=30 install --no-download qemu-guest-agent
  elif command -v dnf >/dev/null; then
    dnf -y --setopt=timeout=15 --setopt=retries=1 install qemu-guest-agent
  elif command -v zypper >/dev/null; then
    timeout 60 zypper -n refresh && zypper -n --no-refresh install qemu-guest-agent
  fi
}

command -v qemu-ga >/dev/null || install_agent
systemctl start --no-block qemu-guest-agent || echo "capve: the guest agent is not available" >&2
exit 0
