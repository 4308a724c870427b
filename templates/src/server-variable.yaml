- name: serverRef
  value:
    #include server.yaml
