"""`compare`: a paired test of two runs that were tested on the same rows."""

import json
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from lit_rlhf.cli.arguments import command_parser
from lit_rlhf.cli.tested import FORMAT_VERSION, by_test_row, digest_of, row_numbers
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
from lit_rlhf.common.privacy import holds_private
from lit_rlhf.run import runs


class _Test(NamedTuple):
    prompts: list[Any]
    numbers: list[dict[str, float]]  # of each row
    names: list[str]  # of those that were estimated
    references: list[Any]  # of each row
    # A digest of each option behind the rewards, or None where its private values are unknown. Empty without rewards.
    rewarded_by: dict[str, str | None]
    columns: dict[str, str]  # a digest of each of the data's other columns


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
    _require_scored_alike(first, second)

    from lit_rlhf.rewards.statistics import paired_difference

    results, pairs = {}, list(zip(first.numbers, second.numbers, strict=True))
    for name in (name for name in first.names if name in second.names):
        if both := [(a[name], b[name]) for a, b in pairs if name in a and name in b]:
            difference, p = paired_difference(name, both)
            means = {"first": fmean(a for a, _ in both), "second": fmean(b for _, b in both)}
            results[name] = means | dict(zip(("difference", "low", "high", "n"), difference, strict=True))
            results[name]["p"] = p
    require(results, "The two tests have no figure in common.")
    print(
        json.dumps(as_json(results))
        if options.json
        else printable("\n".join(_table(results, options, len(pairs))))
    )


def _require_scored_alike(first: _Test, second: _Test) -> None:
    """Refuse two tests whose figures could differ for another reason than their models."""
    options = [name for name in first.rewarded_by if name in second.rewarded_by]
    unknown = [name for name in options if None in (first.rewarded_by[name], second.rewarded_by[name])]
    require(
        not unknown,
        f"One test's {' and '.join(unknown)} had private options, and its {runs.TEST_DIGESTS} is missing or "
        "unreadable, so the two may have been scored differently. Copy that file too, or test again.",
    )
    unlike = [name for name in options if first.rewarded_by[name] != second.rewarded_by[name]]
    if first.references != second.references:
        unlike.append("the references")
    unlike += [
        f"the column {name}"
        for name, digest in first.columns.items()
        if second.columns.get(name, digest) != digest
    ]
    require(
        not unlike,
        f"The two tests differ in {' and '.join(unlike)}, so a difference in their figures need not come from the "
        "models. Test both with the same rewards and data.",
    )


def _reward_digests(options: dict[str, Any], folder: Path) -> dict[str, str | None]:
    if not any(map(options.get, ("rewards", "environment_factory", "agent", "tasks"))):
        return {}
    with suppress(OSError):
        return dict(json.loads((folder / runs.TEST_DIGESTS).read_bytes()))
    return {name: None if holds_private(value) else digest_of(value) for name, value in options.items()}


def _read(path: Path) -> _Test:
    folder = runs.newest_with(path, runs.TEST_ROWS)
    file = folder / runs.TEST_ROWS if folder else path if path.is_file() else None
    if file is None:
        raise UserError(f"{path} holds no {runs.TEST_ROWS}. Run `test` on it first.")
    try:
        groups = by_test_row(list(map(json.loads, file.read_bytes().splitlines())))
        numbers = list(map(row_numbers, groups))
        names, summary = list(dict.fromkeys(name for row in numbers for name in row)), {}
        if file.name == runs.TEST_ROWS and file.with_name(runs.TEST_SUMMARY).exists():
            summary = json.loads(file.with_name(runs.TEST_SUMMARY).read_bytes())
            require_known_format(summary["format_version"], FORMAT_VERSION, file)
            names = list(summary["estimates"])
        return _Test(
            prompts=[group[0]["prompt"] for group in groups],
            numbers=numbers,
            names=names,
            references=[group[0].get("references") for group in groups],
            rewarded_by=_reward_digests(dict(summary.get("rewarded_by", {})), file.parent),
            columns=dict(summary.get("columns", {})),
        )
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
        interval = "" if each["low"] is None else f"{each['low']:z.4f} to {each['high']:z.4f}, "
        interval = "" if each["p"] is None else f"   {interval}p = {each['p']:.2g}"
        means = f"{each['first']:z10.4f}{each['second']:z10.4f}{each['difference']:+z12.4f}"
        lines.append(f"  {one_line(name, 40):<{width}}{means}{interval}")
    return lines
