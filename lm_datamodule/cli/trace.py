import argparse

from lm_datamodule.cli.compose import compose, open_data, wants_colour
from lm_datamodule.order.batching import Cursor
from lm_datamodule.reports.terminal import legend, origin, row_text
from lm_datamodule.reports.trace import trace_step
from lm_datamodule.resume.run import Run


def run(arguments: argparse.Namespace) -> None:
    data, colour = open_data(arguments), wants_colour(arguments)
    accumulate = compose(arguments)["trainer"].get("accumulate_grad_batches", 1)
    checkpoint = arguments.checkpoint or Run.fresh(data).state(Cursor(), data.vocabulary)
    batching = data.batching(data.options.batch_size, arguments.ranks or 1, accumulate)
    rows = trace_step(data, checkpoint, arguments.step, batching)
    print(f"step {arguments.step}: {len(rows)} rows.  {legend(colour)}")
    for row in rows:
        print(f"\n── batch {row.batch}, rank {row.rank}, {origin(row, most=None)}\n{row_text(row, colour)}")
