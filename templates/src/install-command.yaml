- /etc/capve/configure-containerd.sh || exit 1
# In a subshell, as kubeadm would pass the proxy on to the control plane's Pods.
- (. /etc/capve/settings.sh && /var/lib/capve/install-kubernetes.sh '{{ ds.meta_data.kubernetes_version }}' "$$(setting binaries_url)") || exit 1
