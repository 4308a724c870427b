#!/usr/bin/env bash
# Unpacks the distribution's cloud-init and netplan, with the packages that they need and this
# machine lacks, into the current folder, and writes `cloud-init` and `netplan` there to run them.
# Nothing is installed, so this needs no root and enables no service.
set -euo pipefail

missing=$(apt-get --simulate --no-install-recommends install cloud-init netplan.io | awk '/^Inst / {print $2}')
# shellcheck disable=SC2086 # One package a word.
apt-get -qq -o APT::Sandbox::User="$(id -un)" download cloud-init netplan.io $missing
for package in *.deb; do
  dpkg-deb -x "$package" root
  rm "$package"
done

# netplan looks its library up as a linker would.
find root -name 'libnetplan.so.*' -execdir ln -sf {} libnetplan.so \;
python=$(find root/usr/bin /usr/bin -maxdepth 1 -name python3 -print -quit)
libraries=$(find "$PWD/root" -maxdepth 3 -type d -name '*-linux-gnu' -printf '%p:')
generator=$(find "$PWD/root" -type f -path '*/netplan/generate')
for program in usr/bin/cloud-init usr/share/netplan/netplan.script; do
  wrapper=$(basename "$program" .script)
  cat >"$wrapper" <<EOF
#!/bin/sh
export PYTHONPATH='$PWD/root/usr/lib/python3/dist-packages' LD_LIBRARY_PATH='${libraries%:}'
export NETPLAN_GENERATE_PATH='$generator'
exec '$(realpath "$python")' '$PWD/root/$program' "\$@"
EOF
  chmod +x "$wrapper"
done
