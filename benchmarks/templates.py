"""Every chat template in TRL's package, on plain, reasoning, tool-calling and multi-turn rows.

The tokens that SFT trains on must equal the template's own rendering, or the row must be refused with the cause. It
exits with 1 if neither holds. Each template gets a byte-level tokenizer whose special tokens are the tags in its text.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.trl_environments import trl_python
from lit_rlhf.common import UserError
from tests.models import templates

_TAG = re.compile(r"<[|｜][^<>\s'\"{}]*>|<[^<>\s'\"{}]*[|｜]>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")


def template_files() -> list[Path]:
    find = "import importlib.util as u; print(u.find_spec('trl').submodule_search_locations[0])"
    folder = Path(subprocess.check_output([trl_python(), "-c", find], text=True).strip(), "chat_templates")
    return sorted(folder.glob("*.jinja"))


def tags_of(template: str) -> list[str]:
    return sorted(set(_TAG.findall(template)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="templates (default: all)")
    parser.add_argument("--verbose", action="store_true", help="show each row, with the trained text marked")
    options = parser.parse_args()
    files = [file for file in template_files() if file.stem in (options.names or [file.stem])]
    counts: Counter[str] = Counter()
    causes: Counter[str] = Counter()
    for file in files:
        text = file.read_text()
        actor = templates.actor_for(text, tags_of(text))
        for name, row in templates.ROWS.items():
            try:
                kind, detail = "equal", templates.verified(actor, row, all_turns="all turns" in name)
            except UserError as error:
                kind, detail = "refused", str(error)
                causes[re.sub(r" of [a-z, ]+:", ":", detail)[:110]] += 1
            except AssertionError as error:
                kind, detail = "WRONG", str(error)
            counts[kind] += 1
            if options.verbose or kind == "WRONG":
                print(f"{file.stem}, {name}: {kind} {detail[-400:]!r}")
    print(*(f"{count:>5}  {cause}" for cause, count in causes.most_common()), sep="\n")
    print(f"{len(files)} templates × {len(templates.ROWS)} rows:", dict(counts))
    sys.exit("WRONG" in counts)


if __name__ == "__main__":
    main()
