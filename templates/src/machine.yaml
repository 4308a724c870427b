image:
  #include image.yaml
#include login.yaml
networkDevices:
  #include nics.yaml
