"""`lm-datamodule prepare`: encode the data into the cache."""

import argparse

from lm_datamodule.cli.compose import placed_feed
from lm_datamodule.reports.summary import summarise


def run(arguments: argparse.Namespace) -> None:
    feed, placement = placed_feed(arguments)
    print(summarise(feed.prepare(arguments.ray), placement.layout(feed.batch_size)))
    print(f"Ready in {feed.context.cache.root}")
