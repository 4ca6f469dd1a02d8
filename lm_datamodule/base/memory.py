"""Mapped files, and copies out of them by address.

Working with addresses lets one NumPy index gather from any number of files at once, so a thousand shards cost what one
does. The views made here span the gaps between mappings: they are only ever indexed at addresses inside a mapping that
the caller keeps alive, and never leave this module.
"""

import ctypes
import mmap
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.base.errors import DataError

_FEW_PIECES = 200  # below this, a Python loop beats sorting the pieces by size

if sys.platform == "win32":

    def _advise(address: int, size: int, advice: str) -> None:
        """Windows has no madvise; its own read-ahead applies."""

    def disk_reads() -> int:
        return 0

else:
    import resource

    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

    def _advise(address: int, size: int, advice: str) -> None:
        slack = address % mmap.PAGESIZE
        _madvise(address - slack, size + slack, getattr(mmap, advice))

    def disk_reads() -> int:
        """Return a counter that moves whenever this process has to read from storage."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_inblock + usage.ru_majflt


def map_file(path: str, size: int, random: bool = False) -> Array:
    """Map the file's bytes, without keeping it open. With `random`, a page fault reads one page and no more."""
    try:
        with pa.memory_map(path) as file:
            # Reading it all would ask the system to fetch it. One byte keeps the whole map alive just as well.
            first = file.read_buffer(1)
            data = np.frombuffer(pa.foreign_buffer(first.address, file.size(), first), np.uint8)
    except OSError as error:
        raise DataError(f"{path} can no longer be read: {error}") from None
    if len(data) != size:
        raise DataError(f"{path} changed while it was in use: it had {size:,} bytes and now has {len(data):,}.")
    if random:
        _advise(address_of(data), size, "MADV_RANDOM")
    return data


def keep_freed_memory() -> None:
    """Have glibc keep freed arrays of a block's size, since faulting them in again can halve the speed.

    It hands them back to the system until it has seen a larger one freed.
    """
    np.empty(30 << 20, np.uint8)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def read_soon(addresses: Ints, sizes: Ints) -> None:
    """Have the system read these ranges in the background, all at once."""
    for address, size in zip(addresses.tolist(), sizes.tolist()):
        _advise(address, size, "MADV_WILLNEED")


def gather(addresses: Ints, length: int, dtype: np.dtype[Any]) -> Array:
    """Return a row of `length` values from each address."""
    low, high, size = int(addresses.min()), int(addresses.max()), length * dtype.itemsize
    if (high - low) * size >= 2**62:  # NumPy cannot describe a view this large
        rows = np.empty((len(addresses), length), dtype)
        _copy_each(rows.reshape(-1), np.arange(len(rows)) * length, addresses, np.full(len(rows), length), dtype)
        return rows
    return _view_at_addresses(low, high, size)[addresses - low].view(dtype).reshape(-1, length)


def copy_pieces(out: Array, destinations: Ints, addresses: Ints, lengths: Ints, dtype: np.dtype[Any]) -> None:
    """Copy `lengths[i]` values from `addresses[i]` to `out[destinations[i]:]`."""
    if len(lengths) < _FEW_PIECES or dtype != out.dtype:
        _copy_each(out, destinations, addresses, lengths, dtype)
        return
    # One NumPy index copies runs of one length. A piece of 2**k to 2**(k + 1) values is two such runs, which overlap:
    # its first 2**k values and its last 2**k.
    exponents = np.frexp(lengths)[1] - 1
    for exponent in np.flatnonzero(np.bincount(exponents)).tolist():
        here, run_length = np.flatnonzero(exponents == exponent), 1 << exponent
        to_second_run = lengths[here] - run_length
        run_addresses = _alternating(addresses[here], addresses[here] + to_second_run * dtype.itemsize)
        run_destinations = _alternating(destinations[here], destinations[here] + to_second_run)
        run_dtype = f"V{run_length * dtype.itemsize}"
        runs_of_out = np.ndarray(len(out) - run_length + 1, run_dtype, out, strides=out.strides)
        runs_of_out[run_destinations] = gather(run_addresses, run_length, dtype).view(run_dtype)[:, 0]


def _alternating(firsts: Ints, seconds: Ints) -> Ints:
    return np.stack([firsts, seconds], 1).ravel()


def _copy_each(out: Array, destinations: Ints, addresses: Ints, lengths: Ints, dtype: np.dtype[Any]) -> None:
    if len(lengths):
        ends = addresses + lengths * dtype.itemsize
        low = int(addresses.min())
        memory = _view_at_addresses(low, int(ends.max()) - 1, 1)
        for at, length, start, end in np.stack([destinations, lengths, addresses - low, ends - low], 1).tolist():
            out[at : at + length] = memory[start:end].view(dtype)


def _view_at_addresses(low: int, high: int, size: int) -> Array:
    """Return an array whose item i is the `size` bytes at address `low + i`."""
    interface = {"data": (low, True), "shape": (high - low + 1,), "strides": (1,), "typestr": f"|V{size}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
