- path: /etc/capve/install-kubernetes.sh
  permissions: "0755"
  content: |
    #include install-kubernetes.sh
- path: /etc/capve/fill-in.sh
  permissions: "0755"
  content: |
    #include fill-in.sh
