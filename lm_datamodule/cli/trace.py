"""`lm-datamodule trace`: the rows of one training step."""

import argparse

from lm_datamodule.cli.compose import compose, wants_colour
from lm_datamodule.feed import Feed
from lm_datamodule.loading.placement import Placement
from lm_datamodule.reports.terminal import legend, origin, row_text
from lm_datamodule.reports.trace import trace_step


def run(arguments: argparse.Namespace) -> None:
    config, colour = compose(arguments), wants_colour(arguments)
    placement = Placement(ranks=arguments.ranks or 1, accumulate=config["trainer"].get("accumulate_grad_batches", 1))
    rows = trace_step(Feed(**config["data"]), arguments.checkpoint, arguments.step, placement)
    print(f"step {arguments.step}: {len(rows)} rows.  {legend(colour)}")
    for row in rows:
        print(f"\n── batch {row.batch}, rank {row.rank}, {origin(row, most=None)}\n{row_text(row.runs, colour)}")
