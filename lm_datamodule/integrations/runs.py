"""Causal attention over one flat row of trees, at the cost of what each query really sees.

The trees lie depth first, so their depths say all. A *run* is a stretch in which each position follows from the one
before it. Its queries see its *path*: the positions above the run, and then the run itself. A document is one run.
"""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from lm_datamodule.base.arrays import Array, edges_of

_KEYS_PER_POSITION = 4  # the most that are gathered at once, for each position of the row
_MASKED_QUERIES = 256  # at a time, since a kernel that takes a mask visits every pair


class _Runs(NamedTuple):
    """Consecutive runs, whose paths are gathered together."""

    query_counts: list[int]
    key_counts: list[int]
    query_edges: torch.Tensor
    key_edges: torch.Tensor
    keys: torch.Tensor | None
    """The positions of one path after the other. None where those are the whole row."""


class FlatRow:
    """The runs of a row with these depths."""

    def __init__(self, depths: Array, device: torch.device) -> None:
        edges = [0, *(np.flatnonzero(np.diff(depths) != 1) + 1).tolist(), len(depths)]
        groups: list[list[tuple[int, Array]]] = [[]]
        path, gathered = np.arange(0), 0
        for start, end in pairwise(edges):
            path = np.concatenate([path[: depths[start]], np.arange(start, end)])
            gathered += len(path)
            if gathered > _KEYS_PER_POSITION * len(depths):
                groups.append([])
                gathered = len(path)
            groups[-1].append((end - start, path))
        has_branches = bool(depths[edges[:-1]].any())
        self._groups = [_runs_of(group, has_branches, device) for group in groups]
        self._depths = torch.tensor(depths, device="cpu")

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> torch.Tensor:
        """All tensors are [positions, heads, size]. With a `window`, a query sees the last so many of its path."""
        device = query.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
        is_one_operator = torch.compiler.is_compiling() and not dropout
        output: torch.Tensor = (
            _attend(query, key, value, self._depths, window, scale)
            if is_one_operator
            else self._attend_eagerly(query, key, value, window, scale, dropout)
        )
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _attend_eagerly(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *options: Any) -> Any:
        parts = self._parts(query, *options)
        if len(parts) == 1:
            return parts[0][0](query, key, value)
        # Many branches below one long prompt: its copies are gathered again in the backward pass, and not kept.
        return torch.cat([checkpoint(attend, queries, key, value, use_reentrant=False) for attend, queries in parts])

    def _parts(self, query: torch.Tensor, *options: Any) -> list[tuple[Callable[..., torch.Tensor], torch.Tensor]]:
        """For each group of runs: its attention as a function of its queries and of all keys and values, and those."""

        def attend(runs: _Runs, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            if runs.keys is not None:
                key, value = key.index_select(0, runs.keys), value.index_select(0, runs.keys)
            has_kernel = _has_flash_kernel(query.device, query.dtype, query.shape[2], value.shape[2])
            return (_attend_at_once if has_kernel else _attend_run_by_run)(runs, query, key, value, *options)

        queries = query.split([sum(runs.query_counts) for runs in self._groups])
        return [(functools.partial(attend, runs), part) for runs, part in zip(self._groups, queries)]


# To torch.compile the attention is one operator, so that the graph is the same for any runs.


@functools.lru_cache(maxsize=1)
def _row_of(depths: bytes, device: torch.device) -> FlatRow:
    return FlatRow(np.frombuffer(depths, np.int64), device)


@torch.library.custom_op("lm_datamodule::attend", mutates_args=())
def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    depths: torch.Tensor,
    window: int | None,
    scale: float | None,
) -> torch.Tensor:
    parts = _row_of(depths.numpy().tobytes(), query.device)._parts(query, window, scale, 0.0)
    return torch.cat([attend(queries, key, value) for attend, queries in parts]).contiguous()


@torch.library.custom_op("lm_datamodule::attend_backward", mutates_args=())
def _attend_backward(
    gradient: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    depths: torch.Tensor,
    window: int | None,
    scale: float | None,
) -> list[torch.Tensor]:
    parts = _row_of(depths.numpy().tobytes(), query.device)._parts(query, window, scale, 0.0)
    gradients = gradient.split([len(queries) for _, queries in parts])
    of_queries, of_keys, of_values = zip(
        *(torch.func.vjp(attend, queries, key, value)[1](part) for (attend, queries), part in zip(parts, gradients))
    )
    wholes = (torch.cat(of_queries), torch.stack(of_keys).sum(0), torch.stack(of_values).sum(0))
    return [whole.contiguous() for whole in wholes]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


_attend.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:2], value.shape[2]))
_attend_backward.register_fake(lambda _, *inputs: [tensor.new_empty(tensor.shape) for tensor in inputs[:3]])
_attend.register_autograd(
    lambda ctx, gradient: (*_attend_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None),
    setup_context=_keep_inputs,
)


def _runs_of(group: list[tuple[int, Array]], has_branches: bool, device: torch.device) -> _Runs:
    query_counts, paths = [count for count, _ in group], [path for _, path in group]
    key_counts = [len(path) for path in paths]
    return _Runs(
        query_counts,
        key_counts,
        torch.tensor(edges_of(query_counts), dtype=torch.int32, device=device),
        torch.tensor(edges_of(key_counts), dtype=torch.int32, device=device),
        torch.tensor(np.concatenate(paths), device=device) if has_branches else None,
    )


def _attend_at_once(
    runs: _Runs,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> torch.Tensor:
    """The kernel of torch's `varlen_attn`, which itself takes no dropout, and in many releases no shared heads."""
    # The bounds are 2 at the least, since the kernel takes 1 for decoding, and goes another way.
    edges = (runs.query_edges, runs.key_edges, max(2, *runs.query_counts), max(2, *runs.key_counts))
    reach = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    outputs: tuple[torch.Tensor, ...] = torch.ops.aten._flash_attention_forward(
        query, key, value, *edges, dropout, is_causal=True, return_debug_mask=False, scale=scale, **reach
    )
    return outputs[0]


def _attend_run_by_run(
    runs: _Runs,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    window: int | None,
    scale: float | None,
    dropout: float,
) -> torch.Tensor:
    attend = functools.partial(scaled_dot_product_attention, dropout_p=dropout, scale=scale, enable_gqa=True)
    if query.is_cuda:  # where only the flash kernel takes shared heads
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    outputs = []
    for run in zip(query.split(runs.query_counts), key.split(runs.key_counts), value.split(runs.key_counts)):
        queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in run)  # [1, heads, positions, size]
        depth, length = keys.shape[2] - queries.shape[2], keys.shape[2]
        reach = window or length
        if depth == 0 and length <= reach:
            outputs.append(attend(queries, keys, values, is_causal=True))
            continue
        for tile in queries.split(_MASKED_QUERIES, 2):
            first, end = max(0, depth + 1 - reach), depth + tile.shape[2]
            mask = tile.new_ones(end - depth, end - first, dtype=torch.bool)
            mask = mask.tril(depth - first).triu(depth - first + 1 - reach)
            outputs.append(attend(tile, keys[:, :, first:end], values[:, :, first:end], attn_mask=mask))
            depth = end
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


@functools.cache
def _has_flash_kernel(device: torch.device, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    """Whether the kernel runs here, and is right on a small tree, with and without a window."""
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16) or key_size != value_size:
        return False
    runs = _runs_of([(6, np.arange(6)), (3, np.arange(7))], False, device)
    generator = torch.Generator().manual_seed(0)
    query, key, value = [
        torch.randn(positions, heads, key_size, generator=generator, device="cpu").to(device, dtype)
        for positions, heads in [(9, 4), (13, 2), (13, 2)]
    ]

    def agrees(window: int | None) -> bool:
        found, expected = (
            kernel(runs, query, key, value, window, None, 0.0) for kernel in (_attend_at_once, _attend_run_by_run)
        )
        return torch.allclose(found, expected, atol=0.05)

    try:
        return agrees(None) and agrees(3)
    except RuntimeError:  # an older GPU, or heads of a size that it was not built for
        return False
