#!/usr/bin/env bash
# Usage: build-images.sh PROGRAMS INSTALLER MIRROR_URL
# Builds, as root and in the current folder, all that real guests need in place of the internet:
#   stock.img       Debian 12 with cloud-init, and with neither a guest agent nor Kubernetes
#   apt/, release/  the packages and programs that a builder or a first boot installs from MIRROR_URL
#   registry/       container images: a manifest for each by its name, and blobs by their digests
# It also tries INSTALLER, as the one real boot of CI does not run that.
# PROGRAMS is the folder with static builds of Kubernetes and etcd.
set -euo pipefail
programs=$1 installer=$2 mirror_url=$3
version=$("$programs/kubeadm" version -o short)
root=$PWD/root

bootstrap_debian() {
  local packages=linux-image-cloud-amd64,systemd-sysv,udev,dbus,cloud-init,cloud-guest-utils,netplan.io
  packages+=,openssh-server,iproute2,e2fsprogs,fdisk,kmod,procps,curl,zstd
  local later='qemu-guest-agent containerd containernetworking-plugins conntrack iptables busybox-static'
  mkdir apt
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  mmdebstrap --variant=minbase --include="$packages" \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='rm -f "$1"/var/cache/apt/archives/*.deb' \
    --customize-hook="APT_CONFIG=\$MMDEBSTRAP_APT_CONFIG apt-get install -y --download-only $later" \
    --customize-hook='mv "$1"/var/cache/apt/archives/*.deb apt/' \
    bookworm "$root"
  # apt writes an epoch's colon as %3a, which a web server would decode.
  for package in apt/*%*; do mv "$package" "${package//%/_}"; done
  (cd apt && apt-ftparchive packages . >Packages)

  # With NoCloud alone, cloud-init probes no metadata address.
  printf 'datasource_list: [NoCloud, None]\nntp: {enabled: false}\n' >"$root/etc/cloud/cloud.cfg.d/90_lab.cfg"
  printf 'apt: {preserve_sources_list: true}\n' >>"$root/etc/cloud/cloud.cfg.d/90_lab.cfg"
  # Under emulation, the search for an RSA host key's primes takes anything up to half a minute.
  printf 'ssh_genkeytypes: [ed25519]\n' >>"$root/etc/cloud/cloud.cfg.d/90_lab.cfg"
  systemctl --root="$root" mask apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer
  systemctl --root="$root" enable systemd-networkd.service
  # As Ubuntu 26.04's initramfs does, this brings the first NIC up with an address before cloud-init runs.
  cat >"$root/etc/systemd/system/early-nic.service" <<'EOF'
[Unit]
DefaultDependencies=no
After=systemd-udev-trigger.service
Before=cloud-init-local.service systemd-networkd.service
[Service]
Type=oneshot
ExecStart=udevadm settle
ExecStart=sh -ec 'nic=$$(ls -d /sys/class/net/e* | head -n 1 | xargs basename); ip link set $$nic up; ip address add 192.0.2.254/24 dev $$nic; echo $$nic >/run/early-nic'
[Install]
WantedBy=cloud-init-local.service
EOF
  systemctl --root="$root" enable early-nic.service
  echo 'LABEL=root / ext4 defaults 0 1' >"$root/etc/fstab"
  echo LANG=C.UTF-8 >"$root/etc/default/locale"
  echo localhost >"$root/etc/hostname"
  echo '127.0.0.1 localhost' >"$root/etc/hosts"
  rm "$root"/etc/ssh/ssh_host_*
  : >"$root/etc/resolv.conf"
}

# Moves a file into the registry, and prints its descriptor. Usage: blob FILE TYPE
blob() {
  local digest size
  digest=sha256:$(sha256sum "$1" | cut -d ' ' -f 1) size=$(stat -c %s "$1")
  mv "$1" "registry/$digest"
  echo "{\"mediaType\": \"application/vnd.oci.image.$2\", \"digest\": \"$digest\", \"size\": $size}"
}

# Publishes an image with one program, under that program's name.
container_image() {
  local name config
  name=$(basename "$1")
  mkdir -p files/usr/local/bin
  cp "$1" files/usr/local/bin/
  tar -C files -cf layer.tar .
  rm -r files
  cat >config.json <<EOF
{"architecture": "amd64", "os": "linux", "config": {"Env": ["PATH=/usr/local/bin"], "Cmd": ["$name", "sleep", "inf"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum layer.tar | cut -d ' ' -f 1)"]}}
EOF
  config=$(blob config.json config.v1+json)
  cat >"registry/$name" <<EOF
{"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json",
 "config": $config, "layers": [$(blob layer.tar layer.v1.tar)]}
EOF
}

publish_kubernetes() {
  local folder=release/$version/bin/linux/amd64 program
  mkdir -p "$folder" registry
  for program in kubeadm kubelet kubectl; do
    cp "$programs/$program" "$folder/"
    sha256sum "$folder/$program" | cut -d ' ' -f 1 >"$folder/$program.sha256"
  done
  dpkg-deb -x apt/busybox-static_*.deb unpacked
  for program in "$programs"/{kube-apiserver,kube-controller-manager,kube-scheduler,etcd} unpacked/bin/busybox; do
    container_image "$program"
  done
  # Of these, the lab runs only `pause`.
  for program in pause kube-proxy coredns kube-vip; do
    cp registry/busybox "registry/$program"
  done
}

# Runs the cluster template's own installer, less the steps that need a running system.
try_installer() {
  mkdir "$root/mirror" "$root/stubs"
  cp "$installer" "$root/stubs/installer"
  ln -s /bin/true "$root/stubs/modprobe"
  ln -s /bin/true "$root/stubs/sysctl"
  echo 'deb [trusted=yes] file:/mirror/apt ./' >"$root/etc/apt/sources.list"
  unshare --mount --net --pid --fork sh -eus "$root" "$version" <<'EOF'
mount --bind . "$1/mirror"
mount --rbind /dev "$1/dev"
mount -t proc proc "$1/proc"
export PATH=/stubs:/usr/local/bin:/usr/sbin:/usr/bin SYSTEMD_OFFLINE=1 HOME=/root
chroot "$1" sh /stubs/installer "$2" file:///mirror/release </dev/null
chroot "$1" kubelet --version
chroot "$1" containerd config dump | grep -q "SystemdCgroup = true"
EOF
}

# A disk that boots by BIOS, made without a loop device.
write_disk() {
  local image=$1 root_mib=$2
  echo "deb [trusted=yes] $mirror_url/apt ./" >"$root/etc/apt/sources.list"
  : >"$root/etc/machine-id"
  truncate -s "$((root_mib + 65))M" disk.raw
  printf 'start=2048,size=64M,type=e,bootable\nstart=133120,type=83\n' | sfdisk -q disk.raw
  mkfs.vfat -C -F16 -h 2048 boot.img 65536
  syslinux -i boot.img
  # Without tsc=reliable, an emulated guest with two CPUs reads the time from a device, and crawls.
  printf 'DEFAULT l\nLABEL l\n LINUX vmlinuz\n INITRD initrd\n APPEND %s\n' \
    'root=LABEL=root rw console=ttyS0 quiet mitigations=off tsc=reliable' | mcopy -i boot.img - ::syslinux.cfg
  mcopy -i boot.img "$root"/boot/vmlinuz-* ::vmlinuz
  mcopy -i boot.img "$root"/boot/initrd.img-* ::initrd
  dd if=boot.img of=disk.raw bs=1M seek=1 conv=notrunc status=none
  dd if=/usr/lib/syslinux/mbr/mbr.bin of=disk.raw conv=notrunc status=none
  mke2fs -q -t ext4 -L root -d "$root" -E offset=$((65 << 20)) disk.raw "${root_mib}M"
  qemu-img convert -O qcow2 disk.raw "$image"
  sha256sum "$image" | cut -d ' ' -f 1 >"$image.sha256"
  rm disk.raw boot.img
}

bootstrap_debian
write_disk stock.img 1983
publish_kubernetes
try_installer
rm -r "$root" unpacked
