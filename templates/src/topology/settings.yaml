path: /etc/capve/settings
permissions: "0600"
content: |
  http_proxy={{ .httpProxy }}
  no_proxy={{ .noProxy }}
  registry_mirror={{ .registryMirror }}
  binaries_url={{ .kubernetesBinariesURL }}
  cni_url={{ .cniURL }}
