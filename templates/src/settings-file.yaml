- path: /etc/capve/settings
  permissions: "0600"
  content: |
    http_proxy=${NODE_HTTP_PROXY:= }
    no_proxy=${NODE_NO_PROXY:= }
    registry_mirror=${REGISTRY_MIRROR:= }
    #include binaries-url.yaml
    cni_url=${CNI_URL:=https://raw.githubusercontent.com/flannel-io/flannel/v0.28.11/Documentation/kube-flannel.yml}
