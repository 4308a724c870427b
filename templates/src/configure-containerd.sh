#!/bin/sh
# Gives containerd the proxy and the registry mirror of /etc/capve/settings, if there are any.
set -eu
# shellcheck source=templates/src/settings.sh
. /etc/capve/settings.sh
mirror=$(setting registry_mirror)

if [ -n "$proxy" ]; then
  mkdir -p /etc/systemd/system/containerd.service.d
  printf '[Service]\nEnvironmentFile=/etc/capve/proxy.env\n' >/etc/systemd/system/containerd.service.d/20-proxy.conf
  # The proxy's URL may hold a password.
  (umask 077 && env | grep -E '^(http|https|no)_proxy=' >/etc/capve/proxy.env)
  systemctl daemon-reload
  if systemctl --quiet is-active containerd; then
    systemctl restart containerd
  fi
fi
# containerd reads this at each pull.
if [ -n "$mirror" ]; then
  mkdir -p /etc/containerd/certs.d/_default
  printf '[host."%s"]\ncapabilities = ["pull", "resolve"]\n' "$mirror" >/etc/containerd/certs.d/_default/hosts.toml
fi
