"""Every causal architecture that transformers has, at tiny sizes, against plain transformers and peft.

Each agrees, is refused, is wrong, or could not be built: plain transformers did not run it at the sizes tried. It exits
with 1 if one is wrong.
"""

import argparse
import multiprocessing
import os
import runpy
import sys
import traceback
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

from transformers.models.auto import modeling_auto

from lit_rlhf.common import UserError, first_line
from tests.models import agreement
from tests.models.shrinking import tiny_config

_SECONDS = 150


def verdict(name: str, sizes: dict | None, verbose: bool) -> tuple[str, str]:
    with TemporaryDirectory() as temporary:
        os.chdir(temporary)
        step = "building"
        try:
            folder = agreement.saved(tiny_config(name, sizes), "model")
            agreement.plain_runs(folder)
            for step in agreement.CHECKS:
                agreement.CHECKS[step](folder)
        except Exception as error:
            if verbose:
                traceback.print_exc()
            kind = (
                "could not be built"
                if step == "building"
                else "refused"
                if isinstance(error, UserError)
                else "WRONG"
            )
            return kind, f"{step}: {first_line(error)[:200]}"
    return "agrees", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types (default: all)")
    parser.add_argument("--configs", help="a Python file whose CONFIGS maps model types to their sizes")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    sizes = runpy.run_path(options.configs)["CONFIGS"] if options.configs else {}
    names = options.names or list(sizes or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    agreement.warm_up()
    counts: Counter[str] = Counter()
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        pending = [pool.apply_async(verdict, (name, sizes.get(name), options.verbose)) for name in names]
        for name, result in zip(names, pending, strict=True):
            try:
                kind, cause = result.get(_SECONDS)
            except multiprocessing.TimeoutError:
                kind, cause = "WRONG", "it hung or crashed"
            counts[kind] += 1
            print(f"{name:<28}{kind}  {cause}", flush=True)
    print(", ".join(f"{kind}: {count}" for kind, count in counts.most_common()))
    sys.exit("WRONG" in counts)


if __name__ == "__main__":
    main()
