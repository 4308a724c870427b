-
  #include settings.yaml
