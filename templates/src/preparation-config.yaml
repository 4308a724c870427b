cloudConfig: |
  #cloud-config
  write_files:
    #include common-files.yaml
    #include preparation-settings.yaml
    #include install-file.yaml
    - path: /var/lib/capve/pull-images.sh
      permissions: "0755"
      content: |
        #include pull-images.sh
  runcmd:
    - /etc/capve/configure-containerd.sh
    - (. /etc/capve/settings.sh && /var/lib/capve/install-kubernetes.sh "$$KUBERNETES_VERSION" "$$(setting binaries_url)")
    #include pull-command.yaml
    # These may hold the proxy's password. Each machine writes its own.
    - rm -f /etc/capve/settings /etc/capve/proxy.env /etc/systemd/system/containerd.service.d/20-proxy.conf
