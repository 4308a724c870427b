image:
  #include image.yaml
  #include preparation.yaml
#include login.yaml
networkDevices:
  #include nics.yaml
