binaries_url=${KUBERNETES_BINARIES_URL:=https://dl.k8s.io/release}
