"""What the fork server imports once, so that each rank of a test starts in milliseconds."""

import importlib

from lit_rlhf.models.loading.quantization import import_bitsandbytes

import_bitsandbytes()
for name in ["peft", "tests.harness", "tests.tiny", "lit_rlhf.cli.training.lightning", "torch._dynamo"]:
    importlib.import_module(name)
for name in ["ppo", "scst", "supervised", "reward_model"]:
    importlib.import_module(f"lit_rlhf.modules.{name}")
for name in ["gpt2", "t5", "bert", "llama"]:
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")
