"""Other loaders of shuffled windows. Each gives contiguous int64 inputs and targets, at its best settings."""

import gc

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


def litdata(location, batch_size, seq_len, workers, threads=False, **options):
    from litdata.streaming import StreamingDataLoader, StreamingDataset, TokensLoader

    dataset = StreamingDataset(
        str(location), item_loader=TokensLoader(seq_len + 1), shuffle=True, drop_last=True, **options
    )
    if threads:
        options = {"batch_size": batch_size, "collate_fn": _litdata_rows, "drop_last": True}
        return StreamingDataLoader(dataset, num_workers=workers, backend="thread", **options)
    # torch's DataLoader is quicker than litdata's own, which also keeps the state for a resume.
    return DataLoader(dataset, batch_size, collate_fn=_litdata_rows, drop_last=True, **_worker_options(workers))


def import_s3_clients():
    """Before the clock starts, as with all other imports."""
    import s3fs  # noqa: F401
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for a server without TLS
    gc.collect()  # or a pass over all that was imported falls to whoever is unlucky


def _gpt2():
    import fastokens
    from huggingface_hub import hf_hub_download

    return fastokens.Tokenizer.from_file(
        hf_hub_download("openai-community/gpt2", "tokenizer.json", local_files_only=True)
    )


def litdata_pipeline(location, batch_size, seq_len, lanes, workers, **options):
    """From Parquet that `index_parquet_dataset` has indexed."""
    from litdata.pipeline import Pipeline
    from litdata.streaming.item_loader import ParquetLoader

    loader = ParquetLoader(columns=["text"])
    pipeline = Pipeline.from_path(str(location), num_lanes=lanes, item_loader=loader, **options)
    pipeline = pipeline.tokenize(_gpt2(), eos_token_id=50256).pack(seq_len + 1, drop_remainder=True)
    pipeline = pipeline.batch(batch_size, drop_last=True)
    runner = "thread" if workers > 1 else "inline"
    return (shifted(batch["input_ids"]) for batch in pipeline.with_runtime(runner=runner, num_workers=workers))


def _parquet_rows(urls, storage_options):
    from datasets import IterableDataset

    rows = IterableDataset.from_parquet(urls, columns=["text"], storage_options=storage_options)
    return rows.shuffle(0, buffer_size=1000)


def _joined_ids(tokenizer, texts):
    ids, edges = tokenizer.encode_batch_flat(texts, False)
    return np.insert(np.frombuffer(ids, "<u4"), np.frombuffer(edges, "<i8")[1:], 50256)


def datasets_stream(urls, storage_options, batch_size, seq_len):
    """With `map`, so that it has a state to resume from, and with Arrow throughout, which is its quickest."""
    import pyarrow as pa

    tokenizer, width = _gpt2(), seq_len + 1

    def windows(table):
        ids = _joined_ids(tokenizer, table["text"].to_pylist())
        return pa.table({"ids": pa.FixedSizeListArray.from_arrays(ids[: len(ids) // width * width], width)})

    rows = _parquet_rows(urls, storage_options).with_format("arrow").map(windows, batched=True, remove_columns=["text"])
    return map(_arrow_rows, rows.iter(batch_size, drop_last_batch=True))


def bare_stream(urls, storage_options, batch_size, seq_len):
    """The floor: a loop that neither shuffles rows nor can resume."""
    tokenizer, size, held = _gpt2(), batch_size * (seq_len + 1), np.empty(0, np.uint32)
    for documents in _parquet_rows(urls, storage_options).iter(256):
        held = np.concatenate([held, _joined_ids(tokenizer, documents["text"])])
        yield from map(shifted, held[: len(held) // size * size].reshape(-1, batch_size, seq_len + 1))
        held = held[len(held) // size * size :]
