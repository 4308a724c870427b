# Until kubeadm has finished on the first machine, only super-admin.conf has the rights that kube-vip needs.
- >-
  if grep -q '^kubeadm init' /etc/kubeadm.sh; then
  sed -i 's|path: /etc/kubernetes/admin.conf|path: /etc/kubernetes/super-admin.conf|'
  /etc/kubernetes/manifests/kube-vip.yaml; fi
