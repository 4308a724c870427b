#!/bin/sh
# Usage: pull-images.sh VERSION IMAGE...
# Pulls the container images of kubeadm, containerd and the network add-on, and those that are named.
set -eu
# shellcheck source=templates/src/settings.sh
. /etc/capve/settings.sh
version=$1
shift

kubeadm config images list --kubernetes-version "$version" >/run/capve-images
containerd config dump | sed -n "s/^ *sandbox\(_image\)\? = [\"']\(..*\)[\"']/\2/p" >>/run/capve-images
printf '%s\n' "$@" >>/run/capve-images
url=$(setting cni_url)
if [ "$(echo "$url" | tr '[:upper:]' '[:lower:]')" != none ]; then
  curl -fsSL --retry 5 --max-time 120 -o /run/cni.yaml "$url"
  tr -d "\"'\r" </run/cni.yaml | sed -n 's/^[ -]*image: *\([^ ]*\).*/\1/p' >>/run/capve-images
fi

# Unlike the kubelet, ctr takes only whole names.
sed -E '/^$/d; /\//!s|^|library/|; /^([^/]*[.:][^/]*|localhost)\//!s|^|docker.io/|; /[:@][^/]*$/!s|$|:latest|' \
  /run/capve-images | sort -u >/run/capve-pulls
while read -r image; do
  echo "capve: pulling $image"
  ctr --connect-timeout 60s -n k8s.io images pull --hosts-dir /etc/containerd/certs.d "$image" </dev/null >/dev/null
done </run/capve-pulls
