# Log to TensorBoard. Add it after a recipe: --config ppo --config overlays/tensorboard
# It needs `pip install 'lit-rlhf[tensorboard]'`. Watch with `tensorboard --logdir checkpoints`.
trainer:
  logger+: # with +, it adds to the other loggers
    - class_path: lit_rlhf.callbacks.TensorBoard
