apiVersion: v1
kind: Pod
metadata:
  name: kube-vip
  namespace: kube-system
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  containers:
    - name: kube-vip
      image: ${KUBE_VIP_IMAGE:=ghcr.io/kube-vip/kube-vip:v1.2.3}
      args: [manager]
      # With no vip_interface, kube-vip takes the one that has the default route.
      env:
        - name: address
          value: "{{ ds.meta_data.control_plane_host }}"
        - name: port
          value: "{{ ds.meta_data.control_plane_port }}"
        - name: cp_enable
          value: "true"
        - name: cp_namespace
          value: kube-system
        - name: vip_arp
          value: "true"
        - name: vip_leaderelection
          value: "true"
        - name: vip_leaseduration
          value: "15"
        - name: vip_renewdeadline
          value: "10"
        - name: vip_retryperiod
          value: "2"
      securityContext:
        capabilities:
          drop: [ALL]
          add: [NET_ADMIN, NET_RAW]
      volumeMounts:
        - name: kubeconfig
          mountPath: /etc/kubernetes/admin.conf
          readOnly: true
        - name: hosts
          mountPath: /etc/hosts
          readOnly: true
  volumes:
    - name: kubeconfig
      hostPath:
        path: /etc/kubernetes/admin.conf
        type: File
    # Not hostAliases: the kubelet applies those only once it has reached the API server.
    - name: hosts
      hostPath:
        path: /etc/kube-vip.hosts
        type: File
