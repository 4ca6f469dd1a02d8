"""`lm-datamodule export`: write the encoded data as token shards."""

import argparse

from lm_datamodule.base.errors import printable
from lm_datamodule.cli.compose import placed_feed
from lm_datamodule.reports.export import export_shards


def run(arguments: argparse.Namespace) -> None:
    options = {
        name: value for name, value in vars(arguments).items() if name in ("format", "shard_tokens", "overwrite")
    }
    print(printable("\n".join(export_shards(placed_feed(arguments)[0].data, arguments.out, **options))))
