byVersion:
  - template:
      name: "${TEMPLATE_NAME}"
