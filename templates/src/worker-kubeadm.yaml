#include format.yaml
joinConfiguration:
  #include node-registration.yaml
files:
  #include install-file.yaml
preKubeadmCommands:
  #include install-command.yaml
