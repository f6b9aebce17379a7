"""A virtual environment for each release of TRL, made on first use.

Each sees our own environment's packages behind its own. So both sides run the same build of torch and of
transformers, and only TRL and the few packages that we lack are downloaded.
"""

import hashlib
import os
import site
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

TRL = "1.20.0"
TRL_WITH_PPO = "1.12.0"  # the last release that has a PPO trainer

CACHE = Path(os.environ.get("LIT_RLHF_CACHE", "~/.cache/lit-rlhf")).expanduser()


def trl_python(release: str = TRL, cache: Path = CACHE) -> Path:
    """The interpreter that has this release of TRL."""
    if find_spec("trl") and version("trl") == release:
        return Path(sys.executable)
    pins = [f"trl=={release}", *(f"{name}=={version(name)}" for name in ("torch", "transformers"))]
    key = hashlib.sha256(repr((sys.prefix, sys.version, pins)).encode()).hexdigest()[:8]
    folder = cache.resolve() / f"trl-{release}-{key}"
    python, done = folder / "bin" / "python", folder / ".installed"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not done.exists():
            print(f"Installing TRL {release} in {folder}", file=sys.stderr)
            venv.create(folder, clear=True, symlinks=True, with_pip=find_spec("pip") is None)
            packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
            Path(packages, "lit_rlhf_environment.pth").write_text("\n".join(site.getsitepackages()) + "\n")
            subprocess.run([python, "-m", "pip", "install", "--quiet", *pins], check=True, stdout=sys.stderr)
            done.touch()
    return python


if __name__ == "__main__":
    for each in (TRL, TRL_WITH_PPO):
        print(trl_python(each))
