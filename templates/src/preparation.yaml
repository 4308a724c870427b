# This is done once for each version, in a builder VM. Without it, each machine does it at its first boot.
preparation:
  #include preparation-config.yaml
