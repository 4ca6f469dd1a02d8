"""Runs hashing and encoding as Ray tasks. They are the calls that a local run makes, so they write the same bytes."""

import contextlib
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lm_datamodule.base.errors import ConfigError, DataError, import_extra
from lm_datamodule.encoding.chunks import Runner

_CPUS_PER_TASK = 1
_TASKS_AT_ONCE = 4096


@contextlib.contextmanager
def ray_runner(address: str) -> Iterator[Runner]:
    """`address` is Ray's own: "auto" or host:port. A connection that is already open is used as it is."""
    ray = import_extra("ray", "ray")

    def call(function: Callable[[Any], Any], items: Sequence[Any]) -> Any:
        try:
            return [function(item) for item in items]
        except (ConfigError, DataError) as error:
            return error  # as a value, so that it reaches the user without Ray's traceback in its message

    # Ray runs a task again when its worker is lost.
    task = ray.remote(num_cpus=_CPUS_PER_TASK, max_retries=5)(call)

    def run(function: Callable[[Any], Any], items: Sequence[Any], /) -> Iterator[Any]:
        shared, each = ray.put(function), -(-len(items) // _TASKS_AT_ONCE) or 1
        for pending in [task.remote(shared, items[at : at + each]) for at in range(0, len(items), each)]:
            if isinstance(results := ray.get(pending), Exception):
                raise results
            yield from results

    with contextlib.ExitStack() as cleanup:
        if not ray.is_initialized():
            # Ray's own handler exits at once, which would cost a later Trainer its checkpoint on SIGTERM.
            cleanup.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            try:
                ray.init(address=address, log_to_driver=False)
            except ConnectionError:
                raise ConfigError(f'No Ray cluster answers at "{address}". Start one with `ray start`.') from None
            cleanup.callback(ray.shutdown)
        yield run
