# The SSH keys are in the Ignition config.
