- path: /var/lib/capve/install-kubernetes.sh
  permissions: "0755"
  content: |
    #include install-kubernetes.sh
