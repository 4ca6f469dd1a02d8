"""The summary, some plots and some rows as one HTML page, with no scripts and no outside resources."""

from collections.abc import Iterator, Sequence

from lm_datamodule.reading.tally import LISTED
from lm_datamodule.reports.divided_chats import Shown
from lm_datamodule.reports.plots import (
    escaped,
    histogram,
    mix_plot,
    shape_plot,
)
from lm_datamodule.reports.run_summary import PHASE_HEADINGS, SOURCE_HEADINGS, RunSummary
from lm_datamodule.reports.summary import HEADINGS, Summary, document_lengths
from lm_datamodule.reports.terminal import shown
from lm_datamodule.sources.open_data import OpenData

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#777777")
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
        histogram(name, lengths, colours[name], data.options.seq_len)
        for name, member in data.members.items()
        if (lengths := document_lengths(member.train.sample)) is not None and len(lengths)
    ]
    notes = "\n".join(summary.note_lines(LISTED))
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>What the model is fed</title><style>{_STYLE}</style><h1>What the model is fed</h1>",
        _table(HEADINGS, [split.cells() for split in summary.splits], "splits"),
        f"<p>{escaped(summary.footer)}</p>",
        f"<pre>{escaped(notes)}</pre>" if notes else "",
        *(_run_parts(summary.run, colours) if summary.run else ()),
        "<h2>Lengths of the training documents</h2>",
        *(histograms or ["<p>These token files have no index of their documents.</p>"]),
    ]
    parts += ['<h2>Rows</h2><p><span class="loss">loss</span> <span class="masked">no loss</span> ']
    parts += ['<span class="boundary">┃</span> boundary</p>', *map(_row, rows), "</html>"]
    return "\n".join(parts)


def _cells(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escaped(cell)}</{tag}>" for cell in cells) + "</tr>"


def _table(headings: Sequence[str], rows: list[list[str]], kind: str) -> str:
    lines = [_cells("th", headings), *(_cells("td", row) for row in rows)]
    return f'<div class="wide"><table class="{kind}">{"".join(lines)}</table></div>'


def _run_parts(run: RunSummary, colours: dict[str, str]) -> Iterator[str]:
    yield f"<h2>{run.heading}</h2>"
    yield _table(SOURCE_HEADINGS, [own.cells() for own in run.sources], "sources")
    if len(run.phases) > 1:
        yield _table(PHASE_HEADINGS, [own.cells() for own in run.phases], "phases")
        yield shape_plot(run)
    if len(colours) > 1:
        yield mix_plot(run, colours)


def _row(row: Shown) -> str:
    heading, runs = row
    spans = "".join(f'<span class="{kind}">{escaped(shown(kind, text))}</span>' for kind, text in runs)
    return f'<p class="origin">{escaped(heading)}</p><pre>{spans}</pre>'
