# shellcheck shell=sh
# The other scripts source this. It reads /etc/capve/settings as text, and sets up the proxy.
setting() {
  sed -n "s/^$1=//p" /etc/capve/settings | tr -d ' \r'
}

proxy=$(setting http_proxy | sed 's|/$||')
if [ -n "$proxy" ]; then
  case $proxy in
    *://*) ;;
    *) proxy=http://$proxy ;;
  esac
  # With no port, curl would take 1080.
  if ! echo "$proxy" | grep -Eq ':[0-9]+$'; then
    case $proxy in
      https:*) proxy=$proxy:443 ;;
      *) proxy=$proxy:80 ;;
    esac
  fi
  no_proxy=localhost,127.0.0.1,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,.svc,.cluster.local,$(setting no_proxy)
  export http_proxy="$proxy" https_proxy="$proxy" no_proxy
fi
