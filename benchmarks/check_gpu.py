"""Check a GPU machine, with no network and on randomly initialised models, and write one table for the docs.

  python benchmarks/check_gpu.py
  python benchmarks/check_gpu.py --device cpu    # at tiny sizes, which only tries the checks themselves

It exits with 1 if a check fails.
"""

import argparse
import gc
import logging
import os
import sys
import time
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))
# cuBLAS reads the second when it starts, and the resume needs it to repeat its results.
os.environ.update(HF_HUB_OFFLINE="1", CUBLAS_WORKSPACE_CONFIG=":4096:8", HF_HUB_DISABLE_PROGRESS_BARS="1")

import torch
import transformers

from benchmarks.gpu.checks import CHECKS, Machine
from benchmarks.gpu.models import save_llama
from lit_rlhf.cli.quiet import quieten
from lit_rlhf.common import first_line

# the model's shape, prompts an iteration, and the tokens of a prompt and of a response
SIZES = {"cuda": ("1B", 4, 256, 256), "cpu": ("tiny", 2, 8, 8)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS), metavar="NAME")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.md"))
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --device cpu tries the checks without one.")
    quieten()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    shape, *sizes = SIZES[options.device]
    name = torch.cuda.get_device_name() if options.device == "cuda" else "A CPU, not a GPU"
    lines = [
        f"{name}; torch {torch.__version__}, transformers {transformers.__version__}. A random Llama ({shape}) in "
        f"bf16-mixed, with {sizes[0]} prompts of {sizes[1]} tokens × 8 responses of {sizes[2]}.\n",
        "| Check | Found | Passes | Seconds |\n|---|---|---|---|",
    ]
    print(*lines, sep="\n", flush=True)
    failed = False
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        models = (save_llama(each, folder / each, torch.bfloat16, options.device) for each in (shape, "tiny"))
        machine = Machine(options.device, *models, folder, *sizes)
        for check in options.checks:
            start = time.monotonic()
            try:
                found, passes = CHECKS[check](machine)
            except Exception as error:  # the other checks are still worth their minutes
                traceback.print_exc()
                found, passes = first_line(error), False
            gc.collect()
            failed |= passes is False
            verdict = {True: "yes", False: "**no**", None: "n/a"}[passes]
            lines.append(f"| {check} | {found} | {verdict} | {time.monotonic() - start:.0f} |")
            print(lines[-1], flush=True)
            options.output.write_text("\n".join(lines) + "\n", encoding="utf-8")
    sys.exit(failed)


if __name__ == "__main__":
    main()
