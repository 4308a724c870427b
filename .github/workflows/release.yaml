name: Release

on:
  push:
    tags: [v*]

permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - name: Build
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME
          echo "IMAGE=$image" >>"$GITHUB_ENV"
          make release IMAGE="$image"
          test -d "dist/infrastructure-capve/$GITHUB_REF_NAME" || {
            echo "The tag is not the version in Cargo.toml." >&2
            exit 1
          }
      - name: Push the image
        run: |
          skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          skopeo copy oci-archive:dist/capve-image.tar "docker://$IMAGE"
      # clusterctl reads a GitHub release as one flat folder.
      - name: Publish
        run: |
          mkdir assets
          cp dist/capve-* dist/infrastructure-capve/*/* assets/
          (cd assets && sha256sum -- *) >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes assets/* SHA256SUMS
