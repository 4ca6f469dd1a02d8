"""The plots of the page that `inspect` writes, as inline SVG."""

import html
import itertools
from collections.abc import Iterator

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.errors import printable
from lm_datamodule.reports.run_summary import RunSummary

_LEFT, _WIDTH = 70, 860


def escaped(text: str) -> str:
    return html.escape(printable(text))


def _short(number: float) -> str:
    unit = min(4, int(np.log10(max(number, 1))) // 3)
    return f"{number / 1000**unit:.3g}{' kMBT'[unit].strip()}"


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def _figure(width: int, height: int, marks: list[str], caption: str) -> str:
    svg = f'<svg role="img" width="{width}" height="{height}" viewBox="0 0 {width} {height}">{"".join(marks)}</svg>'
    return f"<figure>{svg}<figcaption>{caption}</figcaption></figure>"


def histogram(name: str, lengths: Ints, colour: str, seq_len: int) -> str:
    """On a logarithmic axis, four bars to each doubling, with a line at seq_len."""
    low = int(np.log2(min(lengths.min(), seq_len)))
    high = int(np.log2(max(lengths.max(), seq_len))) + 1
    counts = np.histogram(np.log2(lengths), 4 * (high - low), (low, high))[0]
    scale = 410 / (high - low)
    heights = 120 * counts / counts.max()
    marks = [_bar(40 + i * scale / 4, 140 - h, scale / 4 - 1, h, colour) for i, h in enumerate(heights) if h]
    marks += [
        _bar(40, 140, 410, 1, "#57606a"),
        _label(34, 28, _short(counts.max()), "end"),
        _label(34, 142, "0", "end"),
    ]
    marks += [_label(40 + (p - low) * scale, 155, _short(2**p)) for p in range(low, high + 1, 1 + (high - low) // 10)]
    at = 40 + (np.log2(seq_len) - low) * scale
    marks += [_bar(at, 14, 1, 126, "#1c2128"), _label(at, 10, "seq_len")]
    caption = f"{escaped(name)}: documents by tokens. Median {np.median(lengths):,.0f}, longest {lengths.max():,}."
    return _figure(470, 160, marks, caption)


def _spans(run: RunSummary, starts: list[int]) -> Iterator[tuple[float, float]]:
    """The left edge and the width of each stretch, on the axis of tokens that both plots of a run share."""
    edges = [_LEFT + _WIDTH * tokens / run.tokens for tokens in [*starts, run.tokens]]
    return ((left, right - left) for left, right in itertools.pairwise(edges))


def _token_axis(run: RunSummary, y: float) -> list[str]:
    return [_label(_LEFT + _WIDTH * i / 4, y, _short(run.tokens * i / 4)) for i in range(5)]


def shape_plot(run: RunSummary) -> str:
    marks = _token_axis(run, 146)
    for bottom, option in ((62, "seq_len"), (130, "batch_size")):
        values = [getattr(phase, option) for phase in run.phases]
        marks.append(_label(_LEFT - 6, bottom - 2, option, "end"))
        for value, (left, width) in zip(values, _spans(run, [phase.after_tokens for phase in run.phases])):
            height = 46 * value / max(values)
            marks.append(_bar(left, bottom - height, width, height, "#8c959f"))
            if width > 30:
                marks.append(_label(left + width / 2, bottom - height - 3, f"{value:,}"))
    return _figure(960, 152, marks, "Shape of a batch, by tokens trained on.")


def mix_plot(run: RunSummary, colours: dict[str, str]) -> str:
    marks = _token_axis(run, 186) + [_label(_LEFT - 6, 174 - 160 * at, f"{at:.0%}", "end") for at in (0, 0.5, 1)]
    for (_, shares), (left, width) in zip(run.shares, _spans(run, [tokens for tokens, _ in run.shares])):
        top = 10.0
        for name, share in shares.items():
            marks.append(_bar(left, top, width, 160 * share, colours[name]))
            top += 160 * share
    keys = "".join(
        f'<span class="key" style="background:{colour}"></span>{escaped(name)}' for name, colour in colours.items()
    )
    return _figure(960, 192, marks, f"Share of rows, by tokens trained on.{keys}")
