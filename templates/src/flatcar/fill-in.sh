#!/bin/sh
# Usage: fill-in.sh META_DATA FILE...
# Ignition has no templates, so this puts the meta-data into those of the files that exist.
set -eu
meta_data=$1
shift

for file; do
  [ -f "$file" ] || continue
  while IFS='=' read -r key value; do
    sed -i "s|{{ ds.meta_data.$key }}|$value|g" "$file"
  done <"$meta_data"
done
