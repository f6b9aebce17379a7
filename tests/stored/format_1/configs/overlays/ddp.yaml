# A copy of the model on every device. Add it after a recipe: --config ppo --config overlays/ddp
trainer:
  strategy: ddp
  devices: auto # every GPU. On a CPU, ask for processes with --trainer.devices 2
