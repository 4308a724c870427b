cloudInit:
  user:
    ssh_authorized_keys: [${SSH_AUTHORIZED_KEY:= }]
