"""Randomness as a function of the seed and the step, so that a resumed run need store no generator's state."""

import hashlib
import os
import random

import numpy as np
import torch


def run_seed() -> int:
    """The seed given to Lightning's `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))


def derive_seed(*parts: int | str) -> int:
    """An independent 63-bit seed for each combination, such as (seed, "sample", step, row)."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def permutation(count: int, *parts: int | str) -> np.ndarray:
    return np.random.default_rng(derive_seed(*parts)).permutation(count)


def seed_globals(*parts: int | str) -> None:
    """Seed the global generators, which only users' code draws from."""
    seed = derive_seed(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
