serverRef:
  #include server.yaml
