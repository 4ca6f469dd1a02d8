"""The summary, some plots and some rows as one HTML page, with no scripts and no outside resources."""

import html
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.errors import printable
from lm_datamodule.reading.read_stats import LISTED
from lm_datamodule.reports.run_summary import PHASE_HEADINGS, SOURCE_HEADINGS, RunSummary
from lm_datamodule.reports.summary import HEADINGS, Summary, document_lengths
from lm_datamodule.reports.terminal import shown
from lm_datamodule.reports.text_runs import Shown
from lm_datamodule.sources.open_data import OpenData

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#777777")
_LEFT, _WIDTH = 70, 860  # of a run's plots, in pixels
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 1000px; margin: 2em auto;
  padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .3em .6em; border-bottom: 1px solid #d8dee4 }
.splits tr > :nth-child(-n+2), .sources tr > :first-child { text-align: left } .wide { margin-bottom: 1em }
figure { display: inline-block; margin: 0 1em 1em 0; max-width: 100% } svg { max-width: 100%; height: auto }
svg text { font-size: 11px; fill: #57606a } figcaption, .origin { color: #57606a; overflow-wrap: anywhere }
.origin { margin: 1em 0 .2em; font-size: .85em }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0; padding: .6em; border: 1px solid #d8dee4;
  border-radius: 6px; max-height: 16em; overflow-y: auto; font-size: 13px }
.loss { background: #d2f4dc } .masked { background: #eaeef2; color: #57606a } .padding { color: #0550ae }
.remark { color: #cf222e; font-weight: bold } .boundary { color: #a40e8b; font-weight: bold }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 1em }
"""


def page(data: OpenData, summary: Summary, rows: Sequence[Shown]) -> str:
    colours = {name: _COLOURS[i % len(_COLOURS)] for i, name in enumerate(data.members)}
    histograms = [
        _histogram(name, lengths, colours[name], data.options.seq_len)
        for name, member in data.members.items()
        if (lengths := document_lengths(member.train.sample)) is not None and len(lengths)
    ]
    notes = "\n".join(summary.note_lines(LISTED))
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>What the model is fed</title><style>{_STYLE}</style><h1>What the model is fed</h1>",
        _table(HEADINGS, [split.cells() for split in summary.splits], "splits"),
        f"<p>{_escaped(summary.footer)}</p>",
        f"<pre>{_escaped(notes)}</pre>" if notes else "",
        *(_run_parts(summary.run, colours) if summary.run else ()),
        "<h2>Lengths of the training documents</h2>",
        *(histograms or ["<p>These token files have no index of their documents.</p>"]),
    ]
    parts += ['<h2>Rows</h2><p><span class="loss">loss</span> <span class="masked">no loss</span> ']
    parts += ['<span class="boundary">┃</span> boundary</p>', *map(_row_of_text, rows), "</html>"]
    return "\n".join(parts)


def _table_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_escaped(cell)}</{tag}>" for cell in cells) + "</tr>"


def _table(headings: Sequence[str], rows: list[list[str]], kind: str) -> str:
    lines = [_table_row("th", headings), *(_table_row("td", row) for row in rows)]
    return f'<div class="wide"><table class="{kind}">{"".join(lines)}</table></div>'


def _run_parts(run: RunSummary, colours: dict[str, str]) -> Iterator[str]:
    yield f"<h2>{run.heading}</h2>"
    yield _table(SOURCE_HEADINGS, [source.cells() for source in run.sources], "sources")
    if len(run.phases) > 1:
        yield _table(PHASE_HEADINGS, [phase.cells() for phase in run.phases], "phases")
        yield _shape_plot(run)
    if len(colours) > 1:
        yield _mix_plot(run, colours)


def _row_of_text(row: Shown) -> str:
    heading, runs = row
    spans = "".join(f'<span class="{kind}">{_escaped(shown(kind, text))}</span>' for kind, text in runs)
    return f'<p class="origin">{_escaped(heading)}</p><pre>{spans}</pre>'


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _short_number(number: float) -> str:
    suffixes = ("", "k", "M", "B", "T")
    thousands = min(len(suffixes) - 1, int(np.log10(max(number, 1))) // 3)
    return f"{number / 1000**thousands:.3g}{suffixes[thousands]}"


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def _figure(width: int, height: int, marks: list[str], caption: str) -> str:
    svg = f'<svg role="img" width="{width}" height="{height}" viewBox="0 0 {width} {height}">{"".join(marks)}</svg>'
    return f"<figure>{svg}<figcaption>{caption}</figcaption></figure>"


def _histogram(name: str, lengths: Ints, colour: str, seq_len: int) -> str:
    """Plot the lengths on a logarithmic axis, four bars to each doubling, with a line at seq_len."""
    low = int(np.log2(min(lengths.min(), seq_len)))
    high = int(np.log2(max(lengths.max(), seq_len))) + 1
    counts = np.histogram(np.log2(lengths), 4 * (high - low), (low, high))[0]
    scale = 410 / (high - low)
    heights = 120 * counts / counts.max()
    marks = [_bar(40 + i * scale / 4, 140 - h, scale / 4 - 1, h, colour) for i, h in enumerate(heights) if h]
    marks += [
        _bar(40, 140, 410, 1, "#57606a"),
        _label(34, 28, _short_number(counts.max()), "end"),
        _label(34, 142, "0", "end"),
    ]
    for power in range(low, high + 1, 1 + (high - low) // 10):
        marks.append(_label(40 + (power - low) * scale, 155, _short_number(2**power)))
    at = 40 + (np.log2(seq_len) - low) * scale
    marks += [_bar(at, 14, 1, 126, "#1c2128"), _label(at, 10, "seq_len")]
    caption = f"{_escaped(name)}: documents by tokens. Median {np.median(lengths):,.0f}, longest {lengths.max():,}."
    return _figure(470, 160, marks, caption)


def _token_ranges(run: RunSummary, starts: list[int]) -> Iterator[tuple[float, float]]:
    """Yield the left edge and the width of the range from each start, on the axis that both plots of a run share."""
    edges = [_LEFT + _WIDTH * tokens / run.tokens for tokens in [*starts, run.tokens]]
    return ((left, right - left) for left, right in itertools.pairwise(edges))


def _token_axis(run: RunSummary, y: float) -> list[str]:
    return [_label(_LEFT + _WIDTH * i / 4, y, _short_number(run.tokens * i / 4)) for i in range(5)]


def _shape_plot(run: RunSummary) -> str:
    marks = _token_axis(run, 146)
    for bottom, option in ((62, "seq_len"), (130, "batch_size")):
        values = [getattr(phase, option) for phase in run.phases]
        marks.append(_label(_LEFT - 6, bottom - 2, option, "end"))
        for value, (left, width) in zip(values, _token_ranges(run, [phase.after_tokens for phase in run.phases])):
            height = 46 * value / max(values)
            marks.append(_bar(left, bottom - height, width, height, "#8c959f"))
            if width > 30:
                marks.append(_label(left + width / 2, bottom - height - 3, f"{value:,}"))
    return _figure(960, 152, marks, "Shape of a batch, by tokens trained on.")


def _mix_plot(run: RunSummary, colours: dict[str, str]) -> str:
    marks = _token_axis(run, 186)
    marks += [_label(_LEFT - 6, 174 - 160 * share, f"{share:.0%}", "end") for share in (0, 0.5, 1)]
    for (_, shares), (left, width) in zip(run.shares, _token_ranges(run, [tokens for tokens, _ in run.shares])):
        top = 10.0
        for name, share in shares.items():
            marks.append(_bar(left, top, width, 160 * share, colours[name]))
            top += 160 * share
    keys = "".join(
        f'<span class="key" style="background:{colour}"></span>{_escaped(name)}' for name, colour in colours.items()
    )
    return _figure(960, 192, marks, f"Share of rows, by tokens trained on.{keys}")
