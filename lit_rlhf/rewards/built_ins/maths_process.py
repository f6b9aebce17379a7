"""The process in which `math_answer` runs math-verify. It is run as a script, so that it imports no torch."""

import faulthandler
import json
import sys
from contextlib import redirect_stdout, suppress

_MOST_BYTES = 2**32


def main() -> None:
    try:
        from math_verify import parse, verify
    except ImportError as error:
        print(error)
        return
    with suppress(ImportError, ValueError, OSError):  # not every system can
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))

    def equal(right: str, given: str) -> bool | None:
        expected = parse(right, parsing_timeout=None)
        return (
            bool(verify(expected, parse(given, parsing_timeout=None), timeout_seconds=None))
            if expected
            else None
        )

    # The parser and sympy load on first use, off the clock.
    equal(r"\boxed{\frac{x}{2}}", r"\boxed{0.5 x + 1}")
    print("ready", flush=True)
    for line in sys.stdin:
        right, given, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # it needs no GIL
        with redirect_stdout(sys.stderr):
            verdict = equal(right, given)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
