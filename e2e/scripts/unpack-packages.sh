#!/usr/bin/env bash
# Unpacks the distribution's cloud-init, netplan, Ignition, OpenSSH and promtool, with the packages that
# they need and this machine lacks, into the current folder, and writes a script there to run each program.
# Nothing is installed, so this needs no root and enables no service.
set -euo pipefail

wanted=(cloud-init netplan.io openssh-server openssh-client libnss-wrapper)
missing=$(apt-get --simulate --no-install-recommends install "${wanted[@]}" | awk '/^Inst / {print $2}')
# Newer releases have split it off.
promtool=$(apt-cache pkgnames promtool | grep -x promtool || echo prometheus)
# shellcheck disable=SC2086 # One package a word.
apt-get -qq -o APT::Sandbox::User="$(id -un)" download "${wanted[@]}" ignition "$promtool" $missing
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

ln -s root/usr/bin/ignition-validate root/usr/bin/promtool root/usr/bin/ssh-keygen .
# From OpenSSH 9.8 on, sshd needs to be told where its other parts are.
parts=
for part in Session Auth; do
  file=$PWD/root/usr/lib/openssh/sshd-${part,}
  [ ! -e "$file" ] || parts+=" -o 'Sshd${part}Path=$file'"
done
# Its accounts are those in the files passwd and group of the folder that it is started in.
cat >sshd <<EOF
#!/bin/sh
export LD_LIBRARY_PATH='${libraries%:}' LD_PRELOAD=libnss_wrapper.so
export NSS_WRAPPER_PASSWD="\$PWD/passwd" NSS_WRAPPER_GROUP="\$PWD/group"
exec '$PWD/root/usr/sbin/sshd'$parts "\$@"
EOF
chmod +x sshd
