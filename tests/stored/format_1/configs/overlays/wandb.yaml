# Log to Weights & Biases. Add it after a recipe: --config ppo --config overlays/wandb
# It needs `pip install 'lit-rlhf[wandb]'`. Without a login it logs offline, into the run's folder.
trainer:
  logger+: # with +, it adds to the other loggers
    - class_path: lit_rlhf.callbacks.Wandb
      init_args:
        project: null # WANDB_PROJECT, or lit-rlhf
