# `kubeadm init` gives admin.conf its rights through the address that kube-vip is yet to
# bring up. Only the first machine has super-admin.conf, which needs no such step.
- >-
  if [ -f /run/kubeadm/kubeadm.yaml ]; then
  sed -i 's|path: /etc/kubernetes/admin.conf|path: /etc/kubernetes/super-admin.conf|'
  /etc/kubernetes/manifests/kube-vip.yaml; fi
