"""`lm-datamodule trace`: the rows of one training step."""

import argparse

from lm_datamodule.cli.compose import placed_feed, wants_colour
from lm_datamodule.reports.terminal import legend, origin, row_text
from lm_datamodule.reports.trace import trace_step


def run(arguments: argparse.Namespace) -> None:
    (feed, placement), colour = placed_feed(arguments), wants_colour(arguments)
    rows = trace_step(feed, arguments.checkpoint, arguments.step, placement)
    print(f"step {arguments.step}: {len(rows)} rows.  {legend(colour)}")
    for row in rows:
        print(f"\n── batch {row.batch}, rank {row.rank}, {origin(row, most=None)}\n{row_text(row.runs, colour)}")
