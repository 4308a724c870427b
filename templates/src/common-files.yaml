#include settings-file.yaml
- path: /etc/capve/settings.sh
  permissions: "0644"
  content: |
    #include settings.sh
- path: /etc/capve/configure-containerd.sh
  permissions: "0755"
  content: |
    #include configure-containerd.sh
