talosVersion: "${TALOS_VERSION}"
strategicPatches:
  # Talos keeps the provider ID of the meta-data from the kubelet. Its own cloud controller
  # manager, which needs nothing of Proxmox, copies it to the Node.
  - |
    machine:
      kubelet:
        extraArgs:
          cloud-provider: external
