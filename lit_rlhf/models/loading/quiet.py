"""Calling transformers without its reports, and turning its failures into ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging as transformers_logging

from lit_rlhf.common import UserError, first_line


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide loading reports and bars: we check for missing weights ourselves."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    previous = transformers_logging.set_tqdm_hook(lambda make, a, k: make(*a, **{**k, "disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(previous)


@contextmanager
def explaining_load(name: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} comes with its own code, which was not run. If you trust it, set trust_remote_code."
            ) from error
        raise UserError(f"Cannot load the model {name}.\n({first_line(error)})") from error
