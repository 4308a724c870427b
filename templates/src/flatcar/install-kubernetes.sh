#!/bin/sh
# Usage: install-kubernetes.sh VERSION BASE_URL
# Adds Kubernetes to a stock Flatcar as a system extension, unless the image has that version.
# Ignition could download it, but has only DHCP to do that with.
set -eu
version=$1
base_url=$2

modprobe -a overlay br_netfilter
if [ "$(kubeadm version -o short 2>/dev/null)" = "$version" ]; then
  exit 0
fi

file=kubernetes-$version-$(uname -m | sed 's/x86_64/x86-64/; s/aarch64/arm64/').raw
mkdir -p /opt/extensions/kubernetes /etc/extensions
cd /opt/extensions/kubernetes
curl -fsSL --retry 5 -O "$base_url/$file" -O "$base_url/SHA256SUMS"
sha256sum --check --quiet --ignore-missing SHA256SUMS
ln -sf "$PWD/$file" /etc/extensions/kubernetes.raw
systemd-sysext refresh
systemctl daemon-reload
