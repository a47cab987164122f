"""A chart of cases' times beside their recorded peers'."""

from html import escape

from .cases import Case
from .report import number
from .results import Run

_PEER_BAR, _TOP, _ROW, _BAR, _LETTER = 280, 72, 32, 12, 7
_OURS, _PEERS, _INK = "#1f6feb", "#afb8c1", "#1f2328"


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def _bar(x: float, y: float, length: float, colour: str, label: str) -> str:
    shape = f'<rect x="{x}" y="{y}" width="{length:.1f}" height="{_BAR}" fill="{colour}"/>'
    return shape + _text(x + length + 6, y + _BAR - 2, label)


def svg(title: str, run: Run, cases: list[Case]) -> str:
    """Each row has its own scale, on which the slower of the two is full length."""
    left = 70 + _LETTER * max(len(case.name) for case in cases)
    width = left + _PEER_BAR + 100 + _LETTER * max(len(case.peer) for case in cases)
    height = _TOP + _ROW * len(cases) + 8
    heading = f"{title} on an {run.processor}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="{_INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(16, 26, heading, 'font-size="14" font-weight="bold"'),
        _bar(16, 42, _BAR, _OURS, "indexattn"),
        _bar(110, 42, _BAR, _PEERS, "the fastest peer"),
        _text(260, 40 + _BAR, "Shorter is faster. Sizes are requests × new tokens × context."),
    ]
    for row, case in enumerate(cases):
        ours, theirs = run.times[case.name], float(case.targets["peer_us"])
        scale, y = _PEER_BAR / max(ours, theirs), _TOP + _ROW * row
        parts += [
            _text(16, y + _BAR + 4, case.name),
            _text(left - 46, y + _BAR + 4, f"{theirs / ours:.2f}×", 'font-weight="bold"'),
            _bar(left, y, ours * scale, _OURS, number(ours, " µs")),
            _bar(left, y + _BAR + 1, theirs * scale, _PEERS, f"{theirs:g} µs, {case.peer}"),
        ]
    return "\n".join([*parts, "</svg>\n"])
