"""Other loaders of shuffled windows. Each gives contiguous int64 inputs and targets, at its best settings."""

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, default_collate


def shifted(rows):
    rows = np.asarray(rows)
    return torch.from_numpy(rows[:, :-1].astype(np.int64)), torch.from_numpy(rows[:, 1:].astype(np.int64))


def windows_of(path, seq_len):
    return np.lib.stride_tricks.sliding_window_view(np.asarray(np.memmap(path, np.uint16, "r")), seq_len + 1)[::seq_len]


def _worker_options(workers):
    return {"num_workers": workers, "persistent_workers": workers > 0}


class BareNumpy:
    """The floor: one file, one gather a batch, and an order that is stored."""

    def __init__(self, path, batch_size, seq_len):
        self.windows = windows_of(path, seq_len)
        order = np.random.default_rng(0).permutation(len(self.windows))
        self.order = order[: len(order) // batch_size * batch_size].reshape(-1, batch_size)

    def __iter__(self):
        return (shifted(self.windows[rows]) for rows in self.order)


class _Unfolded:
    def __init__(self, path, seq_len):
        self.windows = torch.from_file(str(path), size=path.stat().st_size // 2, dtype=torch.uint16).unfold(
            0, seq_len + 1, seq_len
        )

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, row):
        return self.windows[row]


def _stacked(rows):
    return shifted(torch.stack(rows).numpy())


def _by_torch(rows):
    rows = default_collate(rows)
    return rows[:, :-1].long(), rows[:, 1:].long()


def unfold(path, batch_size, seq_len, workers, tuned):
    """As it is usually written, or `tuned` to widen with NumPy."""
    options = {"shuffle": True, "drop_last": True, "collate_fn": _stacked if tuned else _by_torch}
    return DataLoader(_Unfolded(path, seq_len), batch_size, **options, **_worker_options(workers))


def _arrow_rows(table):
    return shifted(table["ids"].combine_chunks().flatten().to_numpy().reshape(len(table), -1))


def hf_datasets(corpora, path, batch_size, seq_len, workers):
    import datasets
    import pyarrow as pa

    def make(folder):
        ids = pa.FixedSizeListArray.from_arrays(windows_of(path, seq_len).ravel(), seq_len + 1)
        datasets.Dataset(pa.table({"ids": ids})).save_to_disk(folder)

    dataset = datasets.load_from_disk(corpora.made(f"datasets-{seq_len}", make)).with_format("arrow")
    batches = BatchSampler(RandomSampler(dataset), batch_size, drop_last=True)
    return DataLoader(dataset, None, sampler=batches, collate_fn=_arrow_rows, **_worker_options(workers))


class _Source:
    def __init__(self, path, seq_len):
        self.path, self.seq_len, self.windows = path, seq_len, windows_of(path, seq_len)

    def __reduce__(self):
        return _Source, (self.path, self.seq_len)

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, row):
        return self.windows[row]


class _Endless:
    """Keeps one iterator, so that workers start once."""

    def __init__(self, batches):
        self.batches = iter(batches)

    def __iter__(self):
        return (shifted(next(self.batches)) for _ in iter(int, 1))


def grain(path, batch_size, seq_len, workers):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    rows = grain.MapDataset.source(_Source(path, seq_len)).shuffle(seed=0).repeat()
    batches = rows.batch(batch_size, batch_fn=np.stack).to_iter_dataset(grain.ReadOptions(0, 0))
    return _Endless(batches.mp_prefetch(grain.MultiprocessingOptions(workers, 8)) if workers else batches)


def litdata_chunks(corpora, path, chunks):
    from litdata.streaming import Cache, TokensLoader

    def make(folder):
        folder.mkdir()
        tokens = np.fromfile(path, np.uint16)
        cache = Cache(str(folder), chunk_size=len(tokens) // chunks, item_loader=TokensLoader())
        for number, piece in enumerate(np.split(tokens, 1000)):
            cache[number] = piece
        cache.done()
        cache.merge()

    return corpora.made(f"litdata-{chunks}", make)


def _litdata_rows(rows):
    return shifted(np.stack(rows))


def litdata(location, batch_size, seq_len, workers, **options):
    from litdata.streaming import StreamingDataset, TokensLoader

    dataset = StreamingDataset(
        str(location), item_loader=TokensLoader(seq_len + 1), shuffle=True, drop_last=True, **options
    )
    # torch's DataLoader is quicker than litdata's own, which also keeps the state for a resume.
    return DataLoader(dataset, batch_size, collate_fn=_litdata_rows, drop_last=True, **_worker_options(workers))
