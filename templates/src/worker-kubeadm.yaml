#include format.yaml
joinConfiguration:
  #include node-registration.yaml
files:
  #include common-files.yaml
  #include install-file.yaml
preKubeadmCommands:
  #include install-command.yaml
