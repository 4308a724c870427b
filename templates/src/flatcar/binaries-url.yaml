binaries_url=${KUBERNETES_SYSEXT_URL:=https://extensions.flatcar.org/extensions/kubernetes}
