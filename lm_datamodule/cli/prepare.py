"""`lm-datamodule prepare`: encode the data into the cache."""

import argparse

from lm_datamodule.cli.compose import feed_of
from lm_datamodule.reports.summary import summarise


def run(arguments: argparse.Namespace) -> None:
    feed = feed_of(arguments)
    print(summarise(feed.prepare(arguments.ray), feed.batch_size, 1))
    print(f"Ready in {feed.context.cache.root}")
