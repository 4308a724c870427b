# The addresses need no pool in this manifest.
