# Talos has no SSH.
