"""`compare`: a paired test of two runs that were tested on the same rows."""

import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from lit_rlhf.cli.arguments import command_parser
from lit_rlhf.cli.tested import FORMAT_VERSION, by_test_row, row_numbers
from lit_rlhf.common import (
    UserError,
    as_json,
    counted,
    first_line,
    one_line,
    printable,
    require,
    require_known_format,
)
from lit_rlhf.run import runs


class _Test(NamedTuple):
    prompts: list[Any]
    numbers: list[dict[str, float]]  # of each row
    names: list[str]  # of those that were estimated
    rewarded_by: dict[str, Any]  # the options behind the rewards, where they were recorded


def main(arguments: list[str]) -> None:
    parser = command_parser("compare", "Compare two runs row by row, on what `test` wrote for each.")
    for name in ("first", "second"):
        parser.add_argument(
            name, type=Path, metavar=name.upper(), help="a folder that holds a test, or its test.jsonl"
        )
    parser.add_argument("--json", action="store_true", help="print the figures as one line of JSON")
    options = parser.parse_args(arguments[1:])
    first, second = map(_read, (options.first, options.second))
    require(
        first.prompts == second.prompts,
        f"The two were tested on different rows ({len(first.prompts):,} and {len(second.prompts):,}), so they cannot "
        "be paired. Give both the same --data.test_path.",
    )
    _warn_of_scales(first.rewarded_by, second.rewarded_by)

    from lit_rlhf.rewards.statistics import p_value, summarize

    results, pairs = {}, list(zip(first.numbers, second.numbers, strict=True))
    for name in (name for name in first.names if name in second.names):
        if both := [(a[name], b[name]) for a, b in pairs if name in a and name in b]:
            difference = summarize({name: b - a} for a, b in both)[name]
            means = {"first": fmean(a for a, _ in both), "second": fmean(b for _, b in both)}
            results[name] = means | dict(zip(("difference", "low", "high", "n"), difference, strict=True))
            results[name]["p"] = p_value(difference)
    require(results, "The two tests have no figure in common.")
    print(
        json.dumps(as_json(results))
        if options.json
        else printable("\n".join(_table(results, options, len(pairs))))
    )


def _warn_of_scales(first: dict[str, Any], second: dict[str, Any]) -> None:
    if unlike := printable(", ".join(name for name, own in first.items() if second.get(name, own) != own)):
        print(
            f"Warning: the two were scored under different options ({unlike}), so a difference in reward need not "
            "come from the models. Test both alike.",
            file=sys.stderr,
        )


def _read(path: Path) -> _Test:
    folder = runs.newest_with(path, runs.TEST_ROWS)
    file = folder / runs.TEST_ROWS if folder else path if path.is_file() else None
    if file is None:
        raise UserError(f"{path} holds no {runs.TEST_ROWS}. Run `test` on it first.")
    try:
        groups = by_test_row(list(map(json.loads, file.read_bytes().splitlines())))
        numbers = list(map(row_numbers, groups))
        names, rewarded_by = list(dict.fromkeys(name for row in numbers for name in row)), {}
        if file.name == runs.TEST_ROWS and file.with_name(runs.TEST_SUMMARY).exists():
            summary = json.loads(file.with_name(runs.TEST_SUMMARY).read_bytes())
            require_known_format(summary["format_version"], FORMAT_VERSION, file)
            names, rewarded_by = list(summary["estimates"]), dict(summary.get("rewarded_by", {}))
        return _Test([group[0]["prompt"] for group in groups], numbers, names, rewarded_by)
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is not as `test` writes it ({first_line(error)}).") from error


def _table(results: dict[str, dict[str, Any]], options: Any, rows: int) -> list[str]:
    width = max(len(one_line(name, 40)) for name in results)
    lines = [
        f"{options.second} less {options.first}, paired over {counted(rows, 'row')}:",
        f"  {'':<{width}}{'first':>10}{'second':>10}{'difference':>12}   95% interval, and the paired t test",
    ]
    for name, each in results.items():
        interval = (
            ""
            if each["low"] is None
            else f"   {each['low']:z.4f} to {each['high']:z.4f}, p = {each['p']:.2g}"
        )
        means = f"{each['first']:z10.4f}{each['second']:z10.4f}{each['difference']:+z12.4f}"
        lines.append(f"  {one_line(name, 40):<{width}}{means}{interval}")
    return lines
