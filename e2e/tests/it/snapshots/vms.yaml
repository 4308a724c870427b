# Each entry is a `Case` of snapshots.rs, and has a file of its name in vms/.
blank:
  spec: {}
  edits:
    - {powerState: Stopped}
    - {hardware: {bios: ovmf, tpm: true, sockets: 2}}
    - {hardware: {sockets: null, tpm: null}, powerState: Running}

installer:
  spec:
    iso: local:iso/installer.iso
    bootOrder: [iso, root, lan]
    hardware: {bios: ovmf, secureBoot: true, tpm: true, machine: q35}
    options: {osType: win11}
    disks: [{name: root, size: 64G, bus: sata}]
    networkDevices: [{name: lan, model: e1000}]
  edits:
    - {iso: null, bootOrder: null}

image:
  showsSeed: true
  spec: {image: {}}
  edits:
    - {hardware: {cpu: 4, memory: 8192, disk: 60G}, options: {tags: [Blue], description: Mine., onBoot: false}}
    - {smbios: {serial: abc, family: d e}, options: {tags: [green], description: null}}
    - {smbios: null, options: null, drift: {allowRestart: true}}
    - {drift: {policy: Report}, hardware: {cpu: 1}, node: pve1}

linked_clone_with_cloud_init:
  showsSeed: true
  spec:
    image: {cloneMode: Auto}
    node: pve2
    vmID: 321
    hardware: {disk: +5G}
    sshAuthorizedKeys: [ssh-ed25519 AAAA one]
    cloudInit: {userData: "#cloud-config\npackages: [jq]\n", user: {runCmd: [echo hello]}}
    network: {ipConfig: {ip: 192.0.2.5/24, gateway: 192.0.2.1}, nameServer: 192.0.2.53}
    placement: {antiAffinity: [{group: db}]}
  edits:
    - {network: {ipConfig: {ip: 192.0.2.6/24}}, sshAuthorizedKeys: [ssh-ed25519 AAAA two]}

disks:
  spec:
    image: {}
    disks:
      - {name: root, bus: virtio, size: 20G, cache: writeback}
      - {name: data, slot: 0, size: 2G, backup: false}
      - {name: kept, bus: sata, slot: 1, size: 1G, keep: true}
  edits:
    - disks:
        - {name: root, bus: virtio, size: 25G}
        - {name: data, slot: 0, size: 1G, ssd: false}
        - {name: kept, bus: sata, slot: 1, size: 3G, keep: true}
        - {name: more, bus: virtio, slot: 2, size: 1G}
    - disks:
        - {name: root, bus: virtio, size: 25G}
        - {name: kept, bus: sata, slot: 1, size: 3G, keep: true}

nics:
  spec:
    image: {}
    networkDevices:
      - {name: lan, ipv4: {address: 192.0.2.5/24}}
      - {name: wan, bridge: vmbr1, tag: 7, mtu: 1400, ipv6: {address: auto}}
  edits:
    - networkDevices: [{name: wan, bridge: vmbr1, tag: 8, ipv6: {address: auto}}]
    - networkDevices: [{name: wan, bridge: vmbr1, tag: 8, ipv6: {address: auto}}, {name: dmz, tag: 9}]

template:
  spec: {image: {template: {vmID: 900}}}
  edits:
    - {hardware: {cpuType: x86-64-v3, disk: 70G}}
    - {hardware: {cpuType: null}}

template_with_its_root_disk_placed:
  spec:
    image: {template: {vmID: 900}, cloneMode: Full}
    disks: [{name: root, bus: sata, slot: 1}, {name: data, size: 1G, slot: 0}]

copy:
  spec: {copyOf: {name: legacy}}
  edits:
    - disks: [{name: data, slot: 3, size: 4G}]

copy_resized:
  spec: {copyOf: {vmID: 100}, hardware: {disk: 12G, cpu: 1}, cloudInit: {}}

adopted:
  spec: {adopt: {vmID: 100, name: legacy}}
  edits:
    - {hardware: {memory: 4096, networkDevice: {tag: 7}}, options: {tags: [new]}}
    - disks: [{name: root, bus: virtio, size: 9G, cache: writeback}, {name: old, slot: 3, size: 2G}, {name: new, slot: 4, size: 1G}]
    - {hardware: null, options: null}

adopted_and_destroyed:
  spec:
    adopt: {vmID: 100, name: legacy}
    deletion: {policy: Destroy}
    disks: [{name: root, bus: virtio}, {name: old, slot: 3, size: 2G}]

retained: {spec: {image: {}, deletion: {policy: Retain}}}
protected: {spec: {options: {protection: true}}}

refused_relative_size_of_a_blank_disk: {spec: {hardware: {disk: +1G}}}
refused_two_disks_in_one_slot: {spec: {disks: [{name: data, slot: 0, size: 1G}]}}
refused_option_that_the_bus_lacks: {spec: {disks: [{name: root, bus: virtio, ssd: true}]}}
refused_slot_of_the_iso: {spec: {disks: [{name: data, bus: ide, slot: 2, size: 1G}]}}
refused_unknown_boot_device: {spec: {bootOrder: [floppy]}}
refused_adoption_by_another_name: {spec: {adopt: {vmID: 100, name: other}}}
