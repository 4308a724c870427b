cpu: ${CONTROL_PLANE_CPU:=2}.0
#include memory.yaml CONTROL_PLANE_MEMORY
disk: "${CONTROL_PLANE_DISK:=50G}"
