url: "${IMAGE_URL}"
# The default is refused. An empty checksum would leave the image unverified.
checksum: "${IMAGE_CHECKSUM:=IMAGE_CHECKSUM is not set}"
