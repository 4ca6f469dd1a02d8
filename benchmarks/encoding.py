"""From a file to the first batch, each run in a new process whose imports are done."""

import base64
import itertools
import json
import multiprocessing
import os
import shutil
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import tiktoken
import tiktoken.load
import torch
import xxhash
from huggingface_hub import hf_hub_download
from tiktoken_ext.openai_public import r50k_pat_str

from benchmarks import peers
from benchmarks.measure import compare, fresh, timed
from lm_datamodule import QA, Chars, LMDataModule, Text

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKER = "<|endoftext|>"


def first_batch(source, cache, is_cold, **options):
    warnings.filterwarnings("ignore", ".*do not fit")
    if is_cold:
        shutil.rmtree(cache, ignore_errors=True)
    return timed(lambda: next(iter(LMDataModule(source, cache_dir=cache, **options).train_dataloader())))


def our_ids(source):
    tokens = LMDataModule(source, val_fraction=0).feed.data.splits("train")[0].tokens
    return xxhash.xxh3_64_hexdigest(tokens.read(0, tokens.size))


def with_tiktoken(path, out, ranks_file):
    """Seconds, and a hash of the ids. Processes are quicker than threads."""
    global _encode
    started = time.perf_counter()
    ranks = tiktoken.load.load_tiktoken_bpe(str(ranks_file))
    encoding = tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={MARKER: 50256})
    if path.suffix == ".parquet":
        texts = pyarrow.parquet.read_table(path)["text"].to_pylist()
    elif path.suffix == ".txt":
        texts = path.read_text("utf-8").split(MARKER)
    else:
        with open(path, "rb") as file:
            texts = [json.loads(line)["text"] for line in file]
    end = np.array([50256], np.uint32)

    def _encode(at):
        found = (encoding.encode_to_numpy(text, disallowed_special=()) for text in texts[at : at + 64])
        return np.concatenate([part for ids in found for part in (ids, end)]).astype(np.uint16)

    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork")) as pool, open(out, "wb") as file:
        file.writelines(ids.data for ids in pool.map(_encode, range(0, len(texts), 64)))
    next(iter(peers.BareNumpy(out, 8, 1024)))
    return time.perf_counter() - started, xxhash.xxh3_64_hexdigest(out.read_bytes())


def with_pipeline(folder, batches):
    """litdata keeps no tokens, so its match for our cold start is a whole pass."""
    import litdata.pipeline  # noqa: F401

    return timed(lambda: sum(1 for _ in itertools.islice(peers.litdata_pipeline(folder, 32, 1024, 1, 1), batches)))


def with_ord(path):
    return timed(lambda: torch.tensor([ord(char) for char in path.read_text()]))


def with_tokenizers(path):
    import tokenizers

    def encode():
        tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json", local_files_only=True))
        with open(path, "rb") as file:
            while lines := file.readlines(4 << 20):
                for found in tokenizer.encode_batch_fast([json.loads(line)["text"] for line in lines]):
                    np.array(found.ids, np.uint16)

    return timed(encode)


def _write_ranks(path):
    files = [hf_hub_download("openai-community/gpt2", name) for name in ("merges.txt", "vocab.json")]
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(*files)
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()))


def run(corpora, runs):
    cache, ranks = corpora.folder / "cold-cache", corpora.made("gpt2.tiktoken", _write_ranks)

    def rate(path, function, *arguments):
        return lambda: path.stat().st_size / 1e6 / fresh(function, *arguments)

    def ours(path, source, is_cold=True, **options):
        return rate(path, partial(first_batch, **options), source, cache, is_cold)

    text = corpora.made("prose.txt", lambda path: path.write_text(MARKER.join(corpora.documents()), "utf-8"))
    table = corpora.made(
        "prose.parquet", lambda path: pyarrow.parquet.write_table(pa.table({"text": corpora.documents()}), path)
    )
    megabytes = corpora.prose().stat().st_size / 1e6
    for path in (corpora.prose(), text, table):
        expected = our_ids(Text(path))

        def theirs(path=path, expected=expected):
            seconds, digest = fresh(with_tiktoken, path, corpora.folder / "tiktoken.bin", ranks)
            assert digest == expected, "the ids differ"
            return seconds

        cold, warm = (partial(fresh, first_batch, Text(path), cache, is_cold) for is_cold in (True, False))
        corpora.warm(path)
        contenders = {"lm_datamodule": cold, "lm_datamodule, warm cache": warm}
        contenders["tiktoken, a process per core"] = theirs
        if path == table:
            contenders["litdata's Pipeline, a whole pass"] = partial(
                fresh, with_pipeline, corpora.indexed_parquet(), 1000
            )
        compare(f"{megabytes:.0f} MB of prose as {path.suffix} to a first batch", "seconds", contenders, runs)

    # Four copies, so that loading the tokenizer does not decide. Its word cache then flatters the run with no filter.
    scored = corpora.rows(
        "scored.jsonl", lambda: ({"text": text, "score": i % 10} for i, text in enumerate(corpora.documents() * 4))
    )
    corpora.warm(scored)
    sources = {"a filter that keeps a tenth": Text(scored, filters=[["score", "==", 0]]), "no filter": Text(scored)}
    contenders = {name: partial(fresh, first_batch, source, cache, True) for name, source in sources.items()}
    compare(f"{4 * megabytes:.0f} MB of JSONL to a first batch", "seconds", contenders, runs)

    plain = corpora.made(
        "ascii.txt",
        lambda path: path.write_bytes(text.read_bytes().decode("ascii", "ignore").replace("\0", "").encode()),
    )
    contenders = {f"lm_datamodule, {name}": ours(plain, Chars(plain, alphabet=name)) for name in ("ascii", "corpus")}
    compare(
        "Characters to a first batch", "MB/s", contenders | {"a tensor from ord(c)": rate(plain, with_ord, plain)}, runs
    )

    prose = corpora.prose()
    contenders = {
        "lm_datamodule": ours(prose, Text(prose), tokenizer=SMOL),
        "tokenizers": rate(prose, with_tokenizers, prose),
    }
    compare("JSONL with SmolLM2's tokenizer", "MB/s", contenders, min(runs, 3))

    pairs = corpora.many_pairs()
    compare(
        "QA to a first batch",
        "MB/s",
        {"padded": ours(pairs, QA(pairs)), "packed": ours(pairs, QA(pairs, pack=True))},
        min(runs, 3),
    )
