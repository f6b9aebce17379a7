"""What the fork server does once, so that each rank of a test starts in milliseconds."""

import gc
import importlib
import os
import pkgutil

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the imports below would start CUDA, which does not survive a fork

import lit_rlhf
from lit_rlhf.models.loading.quantization import import_bitsandbytes

gc.disable()  # imports make little garbage, and looking for it is slow
import_bitsandbytes()
for name in ["peft", "tests.harness", "tests.tiny", "tests.probes", "tests.callbacks.steering"]:
    importlib.import_module(name)
for found in pkgutil.walk_packages(lit_rlhf.__path__, "lit_rlhf."):
    importlib.import_module(found.name)
for name in ["torch._dynamo", "torch.distributed.algorithms.ddp_comm_hooks", "torch.utils.serialization"]:
    importlib.import_module(name)
for name in ["gpt2", "t5", "bert", "llama"]:
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")
# The first model that a process loads compiles a thousand regular expressions for this table.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("gpt2")
# A rank's collector would write to every object that it inherits, and so copy the server's memory.
gc.freeze()
gc.enable()
