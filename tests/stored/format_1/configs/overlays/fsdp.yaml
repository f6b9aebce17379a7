# Weights, gradients and optimizer state sharded over every device: --config ppo --config overlays/fsdp
trainer:
  strategy: fsdp
  devices: auto # every GPU. On a CPU, ask for processes with --trainer.devices 2
