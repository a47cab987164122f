"""Results in words: a line for the terminal, and a Markdown table of a whole run."""

from collections.abc import Sequence

from .cases import Case
from .results import Run


def number(value: float | None, suffix: str = "") -> str:
    """Three significant digits, with no exponent."""
    if value is None:
        return ""
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}{suffix}"


def _target(value: float | None, suffix: str = "") -> str:
    return "" if value is None else f"{value:g}{suffix}"


def _reference(case: Case) -> str:
    if len(case.versus) < 2:
        return "".join(case.versus)
    low, high = (name.split()[1].partition("x")[0] for name in case.versus)
    return f"the line from {low} to {high} requests"


def _cells(run: Run, case: Case) -> dict[str, str]:
    timed = run.peer_times.get(case.name, {}).items()
    return {
        "Case": case.name,
        "µs": number(run.times[case.name]),
        "Floor": _target(case.target("floor_us")),
        "Recorded peer": f"{case.peer} {case.targets.get('peer_us', '')}".strip(),
        "Timed in this run": ", ".join(f"{name} {number(us)}" for name, us in timed),
        "Speedup": number(run.speedup(case), "×"),
        "Against": _reference(case),
        "Ratio": number(run.relative_time(case), "×"),
    }


def line(run: Run, case: Case) -> str:
    """It adds the targets that kernels are tuned against."""
    unit = "×" if run.device_type == "cpu" else ""
    must, goal = (_target(bound, unit) for bound in run.bounds(case))
    cells = {"Must": must, "Goal": goal, **_cells(run, case)}
    cells["At most"] = _target(case.target("at_most"), "×")
    head = f"{cells.pop('Case'):<56}{cells.pop('µs'):>8} µs  {run.verdict(case):<7}"
    return (
        head + "; ".join(f"{key.lower()} {text}" for key, text in cells.items() if text)
    ).rstrip()


def summary(run: Run) -> str:
    verdicts = [run.verdict(case) for case in run.cases()]
    met, goals = verdicts.count("met") + verdicts.count("goal"), verdicts.count("goal")
    if not any(verdicts):
        return "No target applies."
    return f"{met} of {met + verdicts.count('missed')} targets met, {goals} at their goal."


def table(rows: Sequence[dict[str, str]]) -> str:
    """A column that is empty throughout is left out."""
    if not rows:
        return "None."
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[each] for each in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def failures(run: Run) -> list[str]:
    return [f"`{name}` failed with `{error}`." for name, error in run.failed.items()]


def markdown(run: Run) -> str:
    parts = [f"### {run.title}", f"Measured on {run.date}, with PyTorch {run.torch_version}."]
    parts.append(table([_cells(run, case) for case in run.cases()]))
    parts += [f"Skipped `{name}`: {reason}." for name, reason in run.skipped.items()]
    return "\n\n".join(parts + failures(run))
