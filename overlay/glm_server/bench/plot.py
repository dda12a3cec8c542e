"""A bar chart as SVG, so that the benchmark needs no plotting library."""

from __future__ import annotations

import math
from html import escape

_LABELS, _BARS, _ROW, _TOP = 400, 440, 18, 40


def bar_chart(title: str, bars: list[tuple[str, float]]) -> str:
    """Ratios on a log scale: bars grow left or right from 1."""
    logs = [math.log(ratio) for _, ratio in bars]
    least, most = min(0, *logs), max(0.1, *logs)

    def x(log: float) -> float:
        return _LABELS + _BARS * (log - least) / (most - least)

    width, height = _LABELS + _BARS + 70, _TOP + _ROW * len(bars) + 10
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="22" font-size="15">{escape(title)} (log scale)</text>',
    ]
    for row, ((label, ratio), log) in enumerate(zip(bars, logs, strict=True)):
        y, left, right = _TOP + _ROW * row, x(min(log, 0)), x(max(log, 0))
        colour = "#2a7ab0" if ratio >= 1 else "#c8552d"
        lines += [
            f'<text x="{_LABELS - 8}" y="{y + 12}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{left:.1f}" y="{y + 2}" width="{right - left:.1f}" '
            f'height="13" fill="{colour}"/>',
            f'<text x="{right + 5:.1f}" y="{y + 12}">{ratio:.2f}x</text>',
        ]
    lines += [f'<path d="M{x(0):.1f} {_TOP}V{height - 10}" stroke="black"/>', "</svg>", ""]
    return "\n".join(lines)
