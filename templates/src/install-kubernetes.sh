#!/bin/sh
# Usage: install-kubernetes.sh VERSION BASE_URL
# Makes a stock Debian or Ubuntu image ready for kubeadm. What the image has already is kept.
set -eu
version=$1
base_url=$2

printf 'overlay\nbr_netfilter\n' >/etc/modules-load.d/kubernetes.conf
modprobe -a overlay br_netfilter
printf 'net.ipv4.ip_forward = 1\nnet.bridge.bridge-nf-call-iptables = 1\n' >/etc/sysctl.d/90-kubernetes.conf
sysctl -q -p /etc/sysctl.d/90-kubernetes.conf

apt_install() {
  export DEBIAN_FRONTEND=noninteractive
  apt-get -q -o Acquire::Retries=5 update
  apt-get -qy -o Acquire::Retries=5 -o DPkg::Lock::Timeout=300 install --no-install-recommends "$@"
}

if ! command -v containerd >/dev/null; then
  apt_install containerd containernetworking-plugins conntrack iptables
  # Network add-ons expect the standard plugins here, and put their own beside them.
  mkdir -p /opt/cni/bin /etc/containerd
  cp /usr/lib/cni/* /opt/cni/bin/
  cat >/etc/containerd/config.toml <<'EOF'
version = 2
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/opt/cni/bin"
[plugins."io.containerd.grpc.v1.cri".registry]
config_path = "/etc/containerd/certs.d"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = true
EOF
  systemctl restart containerd
fi

arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')

# From 1.38 on, Kubernetes refuses containerd 1, which is what Debian 12 and 13 have.
if [ "$(echo "$version" | cut -d. -f2)" -ge 38 ] && containerd --version | grep -Eq ' v?1\.[0-9]+\.'; then
  command -v curl >/dev/null || apt_install curl ca-certificates
  url=https://github.com/containerd/containerd/releases/download/v2.2.1/containerd-2.2.1-linux-$arch.tar.gz
  checksum=$(curl -fsSL --retry 5 "$url.sha256sum" | cut -d' ' -f1)
  curl -fsSL --retry 5 -o /var/tmp/containerd.tar.gz "$url"
  echo "$checksum  /var/tmp/containerd.tar.gz" | sha256sum --check --quiet
  tar -xzf /var/tmp/containerd.tar.gz -C /usr/local
  rm /var/tmp/containerd.tar.gz
  mkdir -p /etc/systemd/system/containerd.service.d
  printf '[Service]\nExecStart=\nExecStart=/usr/local/bin/containerd\n' >/etc/systemd/system/containerd.service.d/10-release.conf
  systemctl daemon-reload
  systemctl restart containerd
fi

if [ "$(kubeadm version -o short 2>/dev/null)" = "$version" ]; then
  exit 0
fi

command -v curl >/dev/null || apt_install curl ca-certificates
for program in kubeadm kubelet kubectl; do
  url=$base_url/$version/bin/linux/$arch/$program
  file=/usr/local/bin/$program
  checksum=$(curl -fsSL --retry 5 "$url.sha256")
  curl -fsSL --retry 5 -o "$file.new" "$url"
  echo "$checksum  $file.new" | sha256sum --check --quiet
  chmod 755 "$file.new"
  mv "$file.new" "$file"
done

# A drop-in of this name also masks the one that a packaged kubelet of another version has.
mkdir -p /etc/systemd/system/kubelet.service.d
cat >/etc/systemd/system/kubelet.service <<'EOF'
[Unit]
Description=Kubernetes node agent
Wants=network-online.target
After=network-online.target containerd.service
ConditionPathExists=/var/lib/kubelet/config.yaml
StartLimitIntervalSec=0
[Service]
Restart=always
RestartSec=10
[Install]
WantedBy=multi-user.target
EOF
cat >/etc/systemd/system/kubelet.service.d/10-kubeadm.conf <<'EOF'
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/local/bin/kubelet --config=/var/lib/kubelet/config.yaml \
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
  --kubeconfig=/etc/kubernetes/kubelet.conf $KUBELET_KUBEADM_ARGS
EOF
systemctl daemon-reload
systemctl enable kubelet
