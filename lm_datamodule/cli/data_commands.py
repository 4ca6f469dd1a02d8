"""`lm-datamodule prepare`, `inspect`, `trace` and `export`. They import no Lightning, and so start much sooner."""

import argparse
import os
import sys
from pathlib import Path

from lm_datamodule.base.errors import ConfigError, printable
from lm_datamodule.base.garbage import rare_collections
from lm_datamodule.cli.compose import compose
from lm_datamodule.feed import Feed
from lm_datamodule.loading.rank_topology import RankTopology
from lm_datamodule.reading.read_stats import LISTED
from lm_datamodule.reports.export import export_shards
from lm_datamodule.reports.imbalance import imbalances
from lm_datamodule.reports.page import page
from lm_datamodule.reports.summary import summarise
from lm_datamodule.reports.terminal import legend, origin, row_text
from lm_datamodule.reports.text_runs import divided_chats
from lm_datamodule.reports.trace import sample_rows, trace_step


def run_prepare(arguments: argparse.Namespace) -> None:
    feed, rank_topology = _feed_and_rank_topology(arguments)
    print(summarise(feed.prepare(arguments.ray), rank_topology.topology(feed.batch_size)))
    print(f"Ready in {feed.context.cache.root}")


def run_inspect(arguments: argparse.Namespace) -> None:
    feed, rank_topology = _feed_and_rank_topology(arguments)
    data, colour = feed.data, _wants_colour(arguments)
    topology = rank_topology.topology(feed.batch_size)
    summary = summarise(data, topology)
    rows = [(origin(row), row.runs) for row in sample_rows(data, arguments.rows)]
    rows += divided_chats(data) if rows else []
    if arguments.html:
        try:
            Path(arguments.html).write_text(page(data, summary, rows), "utf-8")
        except OSError as error:
            raise ConfigError(f"--html {arguments.html} cannot be written: {error.strerror}.") from None
    print(summary.text(LISTED))
    if summary.run is not None and (lines := "\n".join(map(str, imbalances(data, topology)))):
        print(f"\n{lines}")
    if rows:
        print(f"\n{legend(colour)}")
    for heading, runs in rows:
        print(f"\n── {heading}\n{row_text(runs, colour)}")


def run_trace(arguments: argparse.Namespace) -> None:
    feed, rank_topology = _feed_and_rank_topology(arguments)
    rows, colour = trace_step(feed, arguments.checkpoint, arguments.step, rank_topology), _wants_colour(arguments)
    print(f"step {arguments.step}: {len(rows)} rows.  {legend(colour)}")
    for row in rows:
        place = "" if row.rank is None else f"batch {row.batch}, rank {row.rank}, "
        print(f"\n── {place}{origin(row, most=None)}\n{row_text(row.runs, colour)}")


def run_export(arguments: argparse.Namespace) -> None:
    feed, _ = _feed_and_rank_topology(arguments)
    given = {name: getattr(arguments, name) for name in ("format", "shard_tokens", "overwrite") if name in arguments}
    print(printable("\n".join(export_shards(feed.data, arguments.out, **given))))


def _feed_and_rank_topology(arguments: argparse.Namespace) -> tuple[Feed, RankTopology]:
    """The topology has the ranks of --ranks, and the accumulation of the config's trainer."""
    with rare_collections():  # most of this is imports
        sections = compose(arguments)
        feed = Feed(**sections["data"])
    accumulate = sections["trainer"].get("accumulate_grad_batches", 1)
    return feed, RankTopology(ranks=getattr(arguments, "ranks", 1), accumulate=accumulate)


def _wants_colour(arguments: argparse.Namespace) -> bool:
    if arguments.color == "auto":
        return sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return bool(arguments.color == "always")
