cpu: ${WORKER_CPU:=2}.0
memory: ${WORKER_MEMORY:=4096}
disk: "${WORKER_DISK:=50G}"
