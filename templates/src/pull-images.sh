#!/bin/sh
# Usage: pull-images.sh VERSION IMAGE...
# Pulls the container images of kubeadm, containerd and the network add-on, and those that are named.
set -eu
# shellcheck source=templates/src/settings.sh
. /etc/capve/settings.sh
version=$1
shift

repository=$(setting image_repository)
[ -n "$repository" ] || repository=registry.k8s.io
kubeadm config images list --kubernetes-version "$version" --image-repository "$repository" >/run/capve-images
containerd config dump | sed -n "s/^ *sandbox\(_image\)\? = [\"']\(..*\)[\"']/\2/p" >>/run/capve-images
printf '%s\n' "$@" >>/run/capve-images
url=$(setting cni_url)
# A file is on the machines alone.
if echo "$url" | grep -Eiqv '^(none$|file:)'; then
  curl -fsSL --retry 5 --max-time 120 -o /run/cni.yaml "$url"
  sed 's/^ *#.*//' /run/cni.yaml | tr -d "\"'" | grep -Eo '(^|[ {,])image: *[a-zA-Z0-9][a-zA-Z0-9._/:@-]*' |
    sed 's/^.\?image: *//' >>/run/capve-images
fi

pull() {
  ctr --connect-timeout 60s -n k8s.io images pull --hosts-dir /etc/containerd/certs.d "$1" </dev/null >/dev/null 2>/run/capve-error
}

# Unlike the kubelet, ctr takes only whole names.
sed -E '/^$/d; /\//!s|^|library/|; /^([^/]*[.:][^/]*|localhost)\//!s|^|docker.io/|; /[:@][^/]*$/!s|$|:latest|' \
  /run/capve-images | sort -u >/run/capve-pulls
while read -r image; do
  echo "capve: pulling $image"
  if ! pull "$image" && ! pull "$image"; then
    cat /run/capve-error
    # Only the kubelet gets a Pod's imagePullSecrets.
    grep -Eq 'access denied|401 Unauthorized' /run/capve-error || exit 1
  fi
done </run/capve-pulls
