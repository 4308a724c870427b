#!/bin/sh
# Applies the manifest at cni_url, unless the cluster has a network add-on. Every control plane machine
# runs this, so the second makes up for a download that the first could not finish.
set -eu
# shellcheck source=templates/src/settings.sh
. /etc/capve/settings.sh
url=$(setting cni_url)
[ "$(echo "$url" | tr '[:upper:]' '[:lower:]')" != none ] || exit 0

admin() {
  http_proxy='' https_proxy='' kubectl --kubeconfig /etc/kubernetes/admin.conf "$@"
}

install_unless_present() {
  # A Node is Ready only once it has a network add-on.
  ready=$(admin get nodes -o 'jsonpath={..conditions[?(@.type=="Ready")].status}') || return
  case $ready in *True*) return 0 ;; esac

  config=$(admin get configmap kubeadm-config -n kube-system -o 'jsonpath={.data.ClusterConfiguration}') || return
  pods=$(echo "$config" | grep podSubnet: | grep -Eo '[0-9]+(\.[0-9]+){3}/[0-9]+') || pods=10.244.0.0/16
  curl -fsSL --max-time 120 -o /run/cni.yaml "$url" || return
  # flannel's manifest names its default Pod network.
  sed "s|10\.244\.0\.0/16|$pods|" /run/cni.yaml | admin apply --server-side -f -
}

for _ in $(seq 20); do
  if install_unless_present; then
    exit 0
  fi
  sleep 15
done
echo "capve: cannot install the network add-on; apply $url yourself" >&2
exit 1
