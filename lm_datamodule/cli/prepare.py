import argparse

from lm_datamodule.cli.compose import open_data
from lm_datamodule.encoding.ray_runner import ray_runner
from lm_datamodule.reports.summary import summarise


def run(arguments: argparse.Namespace) -> None:
    if arguments.ray is None:
        data = open_data(arguments)
    else:
        with ray_runner(arguments.ray) as runner:
            data = open_data(arguments, runner=runner)
    print(summarise(data, data.options.batch_size, 1))
    print(f"Ready in {data.context.cache.root}")
