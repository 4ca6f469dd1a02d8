import argparse

from lm_datamodule.base.errors import printable
from lm_datamodule.cli.compose import open_data
from lm_datamodule.reports.export import export_shards


def run(arguments: argparse.Namespace) -> None:
    options = {
        name: value for name, value in vars(arguments).items() if name in ("format", "shard_tokens", "overwrite")
    }
    print(printable("\n".join(export_shards(open_data(arguments), arguments.out, **options))))
