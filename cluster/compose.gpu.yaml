# Gives the worker this machine's NVIDIA GPUs:
#   docker compose -f cluster/compose.yaml -f cluster/compose.gpu.yaml up
services:
  worker:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
