"""The tool `python`, which runs a model's code in the sandbox."""

from lit_rlhf import sandbox

_LIMITS = {"time": "took too long", "output": "printed too much", "disk": "wrote too much to files"}


def python(code: str) -> str:
    """Run a Python program, and return what it prints. Nothing is kept between calls, and there is no network.

    Args:
        code: The whole program. Use print() to see a value.
    """
    finished = sandbox.run(str(code), limits=sandbox.Limits(output=2**20))
    parts = [finished.stdout, finished.stderr]
    if finished.ending != "exit":
        # It goes first, as the end may be cut.
        parts.insert(0, f"The program {_LIMITS[finished.ending]}, and was stopped.")
    elif finished.status and not finished.stderr:
        parts.append(f"The program ended with status {finished.status}.")
    return "\n".join(part.rstrip() for part in parts if part.strip()) or "The program printed nothing."
