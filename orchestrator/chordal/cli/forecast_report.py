"""Prints what a run would do: for a dry run, and before a resume or a fork starts."""

from typing import TYPE_CHECKING

from chordal.cli.output import one_line, plural, show

if TYPE_CHECKING:
    from chordal.reuse.forecast import Forecast

_MOST_LISTED = 50
_HEADINGS = {
    "conflict": "in conflict",
    "look": "will list files",
    "run": "will run",
    "wait": "will wait",
    "hold": "will be held",
    "fail": "will fail",
    "follow": "may run after those",
    "drop": "will be left out",
    "leave": "made earlier will not be reached, and will stay as they are",
    "unread": "will not read its list again",
}


def print_forecast(forecast: "Forecast") -> int:
    """Prints a dry run's report, and returns its exit status."""
    show(forecast.to_json(), describe_forecast(forecast))
    return int(bool(forecast.conflict))


def describe_forecast(forecast: "Forecast") -> str:
    lines = [f"{plural(len(forecast.reuse), 'result')} will be reused."]
    if forecast.keep:
        kept = f"{plural(len(forecast.keep), 'effect')} made earlier will not be repeated."
        lines = [*lines, f"Further on, {kept}"] if forecast.reuse else [kept]
    elif forecast.follow and not forecast.reuse:
        lines = ["What can be reused depends on what these steps give."]
    for action, heading in _HEADINGS.items():
        found = getattr(forecast, action)
        if found or (action == "run" and not forecast.conflict):
            lines.append(f"{len(found):,} {heading}{':' if found else '.'}")
        for entry in found[:_MOST_LISTED]:
            why = "" if action == "follow" else f"  {entry.why}"
            lines.append(one_line(f"  {entry.operation}{why}"))
        if len(found) > _MOST_LISTED:
            lines.append(f"  and {len(found) - _MOST_LISTED:,} more; --dry-run --json lists them all")
    return "\n".join(lines)
