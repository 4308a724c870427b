# Each entry is a `Case` of snapshots.rs, and has a file of its name in machines/.
defaults: {showsSeed: true}

linked_clone:
  spec: {image: {cloneMode: Auto}, hardware: {disk: +10G}}

shorthand:
  showsSeed: true
  spec:
    node: pve3
    vmID: 321
    storage: ceph
    hardware:
      disk: 20G
      networkDevice: {model: e1000, bridge: vmbr1, firewall: false, mtu: 1400, rate: "12.", tag: 7, trunks: [8, 9]}
    network:
      ipConfig: {ip: 192.0.2.5/24, gateway: 192.0.2.1, ip6: auto}
      nameServer: 192.0.2.53, 192.0.2.54
      searchDomain: a.example

hardware_and_options:
  spec:
    hardware: {cpu: 4, sockets: 2, cpuType: host, cpuLimit: 3, memory: 8192, machine: q35, secureBoot: true, tpm: true}
    options:
      acpi: true
      balloon: 1024
      clusterTags: false
      description: "Two\nlines."
      extraConfig: {hotplug: "disk,network", cpuunits: "200", vga: std}
      kvm: true
      localTime: false
      numa: true
      onBoot: false
      osType: l26
      protection: true
      reboot: false
      shares: 500
      tablet: false
      tags: [Blue, green;red]
      timeDriftFix: true
      vcpus: 6

disks:
  spec:
    image: {cloneMode: Auto}
    disks:
      - {name: data, size: 10G, storage: ceph, cache: writeback, backup: false}
      - {name: root, size: 30G, ssd: false, discard: false, iothread: false}
      - {name: kept, size: 512M, keep: true}

another_scsi_controller:
  spec:
    options: {extraConfig: {scsihw: lsi}}
    disks: [{name: data, size: 1G}]

instance_type:
  instanceType:
    cpu: 8
    memory: 16384
    cpuType: host
    disks: [{name: root, size: 40G, storage: ceph}, {name: data, size: 5G, ssd: false}]
  spec:
    instanceType: large
    storage: local-lvm
    hardware: {cpu: 6}
    disks: [{name: more, size: 2G}, {name: data, size: 6G}]

several_nics:
  showsSeed: true
  spec:
    network: {nameServer: 192.0.2.53}
    networkDevices:
      - {name: lan, ipv4: {address: 192.0.2.5/24, gateway: 192.0.2.1}, queues: 2}
      - name: storage
        rename: true
        bridge: vmbr1
        macAddr: "02:00:00:00:00:09"
        mtu: 1
        ipv6: {address: "2001:db8::5/64"}
        routes: [{to: "2001:db8:7::/48", via: "2001:db8::2", metric: 7}]
      - {name: idle, linkDown: true}

user_cloud_config:
  showsSeed: true
  machine: {spec: {version: v1.36.3}}
  spec:
    sshAuthorizedKeys: [ssh-ed25519 AAAA one]
    cloudInit: {user: {runCmd: [echo hello], packages: [jq], writeFiles: [{path: /a, content: b}]}}

ignition:
  usesIgnition: true
  showsSeed: true
  spec: {sshAuthorizedKeys: [ssh-ed25519 AAAA one]}

template:
  spec: {image: {template: {tags: [k8s]}}}

template_moved_and_overridden:
  spec:
    node: pve2
    storage: local-lvm
    image: {template: {vmID: 900}}
    hardware: {cpuType: x86-64-v3, tpm: false, networkDevice: {model: vmxnet3}}
    disks: [{name: data, size: 3G}]

template_copied_by_version:
  machine: {spec: {version: v1.36.3}}
  spec:
    node: pve1
    image: {cloneMode: Full, byVersion: [{version: v1.36, template: {name: "ubuntu-2404-kube-{version}"}}]}

failure_domain:
  cluster:
    diskStorage: local-lvm
    scheduling: {vmIDRange: 5000-5099, cpuOvercommit: 2}
    failureDomains: [{name: east, nodes: [pve2], bridge: vmbr1, diskStorage: ceph, scheduling: {reservedMemory: 1024}}]
  machine: {spec: {failureDomain: east}}

high_availability:
  spec:
    storage: ceph
    highAvailability: {enabled: true}
    placement: {nodes: [pve2, pve3], antiAffinity: [{group: etcd, required: true}], affinity: [{group: web}]}
  edits:
    - {highAvailability: {enabled: false}}

refused_missing_instance_type: {spec: {instanceType: none}}
refused_disk_with_no_size: {spec: {disks: [{name: data}]}}
refused_secure_boot_without_uefi: {spec: {hardware: {bios: seabios, secureBoot: true}}}
refused_missing_bridge: {spec: {hardware: {networkDevice: {bridge: vmbr9}}}}
refused_root_only_option: {spec: {options: {hugePages: 2}}}
refused_cloud_config_with_ignition: {usesIgnition: true, spec: {cloudInit: {user: {runCmd: [a]}}}}
