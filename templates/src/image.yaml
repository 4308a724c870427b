url: "${IMAGE_URL}"
checksum: "${IMAGE_CHECKSUM}"
