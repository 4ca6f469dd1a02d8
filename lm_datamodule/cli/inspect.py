"""`lm-datamodule inspect`: the sizes of the data, and some rows."""

import argparse
from pathlib import Path

from lm_datamodule.base.errors import ConfigError
from lm_datamodule.cli.compose import placed_feed, wants_colour
from lm_datamodule.reading.tally import LISTED
from lm_datamodule.reports.divided_chats import divided_chats
from lm_datamodule.reports.page import page
from lm_datamodule.reports.summary import summarise
from lm_datamodule.reports.terminal import legend, origin, row_text
from lm_datamodule.reports.trace import sample_rows


def run(arguments: argparse.Namespace) -> None:
    feed, placement = placed_feed(arguments)
    data, colour = feed.data, wants_colour(arguments)
    summary = summarise(data, placement.layout(feed.batch_size))
    rows = [(origin(row), row.runs) for row in sample_rows(data, arguments.rows)]
    rows += divided_chats(data) if rows else []
    if arguments.html:
        try:
            Path(arguments.html).write_text(page(data, summary, rows), "utf-8")
        except OSError as error:
            raise ConfigError(f"--html {arguments.html} cannot be written: {error.strerror}.") from None
    print(summary.text(LISTED))
    if rows:
        print(f"\n{legend(colour)}")
    for heading, runs in rows:
        print(f"\n── {heading}\n{row_text(runs, colour)}")
