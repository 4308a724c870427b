format: ignition
ignition:
  containerLinuxConfig:
    strict: true
    additionalConfig: |
      systemd:
        units:
          # It would reboot the machine for an update, with no drain.
          - name: locksmithd.service
            mask: true
          - name: kubeadm.service
            enabled: true
            dropins:
              - name: 10-capve.conf
                contents: |
                  [Unit]
                  Wants=network-online.target containerd.service
                  After=network-online.target containerd.service
                  [Service]
                  Environment=PATH=/opt/bin:/usr/sbin:/usr/bin
