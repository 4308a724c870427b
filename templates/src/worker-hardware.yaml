cpu: ${WORKER_CPU:=2}.0
#include memory.yaml WORKER_MEMORY
disk: "${WORKER_DISK:=50G}"
