"""Shards refuse masks and other libraries' chunks by name, and each piece of advice works."""

import json
import re
import struct
from pathlib import Path

import numpy as np
import pytest

from lm_datamodule import DataError, LMDataModule, Shards, Tokenized
from lm_datamodule.reading.text import zstd
from tests.support import llmc, module, rows, split_ids, write

pytestmark = pytest.mark.filterwarnings("ignore:.*not named as token files")

IDS, MASK = list(range(1000, 1008)), [0, 0, 1, 1, 0, 0, 1, 1]
NAMES = [
    ("input_ids.npy", "label_mask.npy"),
    ("token_ids_part_0000.npy", "labels_mask_part_0000.npy"),
    ("train.bin", "train_mask.bin"),
    ("corpus.bin", "lossMask.bin"),
]


def masked(ids_name, mask_name, mask=MASK):
    return write(f"data/{ids_name}", np.array(IDS, "<u2").tobytes()), write(f"data/{mask_name}", bytes(mask))


@pytest.mark.parametrize("names", NAMES)
def test_a_mask_is_refused_however_the_ids_are_named_and_may_be_ignored(names):
    ids, mask = masked(*names)
    for path in ("data", ["data"], "data/*", f"{ids[:-4]}.*", ids, [ids], [ids, mask]):
        with pytest.raises(DataError, match=f"{mask} is a loss mask.*set ignore_masks=True"):
            module(Shards(path, dtype="uint16"))
        assert split_ids(Shards(path, dtype="uint16", ignore_masks=True)) == IDS
    with pytest.raises(DataError, match=f"{mask} is a loss mask"):
        module(Shards(llmc("other/a.bin", IDS), val_path=ids, dtype="uint16"))
    with pytest.raises(DataError, match="path gives only masks"):
        module(Shards(mask, dtype="uint16", ignore_masks=True))


@pytest.mark.parametrize("dtype", [bool, "u1", "<i8", "<f4"])
def test_so_is_a_mask_with_a_numpy_header(dtype):
    np.save("sft_3.npy", np.array(IDS))
    np.save("sft_3_mask.npy", np.array(MASK, dtype))
    for path in ("sft_3.npy", "*.npy"):
        with pytest.raises(DataError, match="sft_3_mask.npy is a loss mask"):
            module(Shards(path))
        assert split_ids(Shards(path, ignore_masks=True)) == IDS


def test_a_remote_mask_is_refused(s3):
    ids, mask = masked(*NAMES[1])
    s3.upload(ids, mask)
    for path in ("data", "data/token_ids*.npy", ids):
        options = {"path": s3.url(path), "dtype": "uint16", "storage_options": s3.options}
        with pytest.raises(DataError, match=f"{mask} is a loss mask"):
            module(Shards(**options))
        assert split_ids(Shards(**options, ignore_masks=True)) == IDS


def test_tokenized_keeps_the_mask_as_the_error_advises():
    ids, mask = masked(*NAMES[0])
    with pytest.raises(DataError, match='give Tokenized rows of "input_ids" and "labels", with -100 where it is 0'):
        module(Shards(ids, dtype="uint16"))
    labels = np.where(np.fromfile(mask, bool), np.fromfile(ids, "<u2").astype(int), -100)
    data = module(Tokenized(dataset=[{"input_ids": IDS, "labels": labels.tolist()}]), seq_len=7)
    assert rows(data.train_dataloader(), "targets") == [[-100, 1002, 1003, -100, -100, 1006, 1007]]


def test_what_masks_none_of_these_ids_is_no_reason_to_refuse():
    ids, _ = masked(*NAMES[0], mask=[1] * 8)
    assert split_ids(Shards(ids, dtype="uint16")) == IDS
    masked(*NAMES[0])
    assert split_ids(Shards(llmc("data/web.bin", range(20)))) == list(range(20))
    write("named/pii_mask.bin", np.array(IDS, "<u2").tobytes())
    write("named/pii.bin", np.array(IDS, "<u2").tobytes())
    assert split_ids(Shards("named", dtype="uint16")) == IDS * 2


def chunk(items, settings=b""):
    """Both libraries write a count, the edges of the items, and the items. MDS has its settings before those."""
    edges = 4 * (items + 2) + len(settings) + 16 * np.arange(items + 1)
    return (
        struct.pack("<I", items)
        + edges.astype("<u4").tobytes()
        + settings
        + np.arange(4 * items, dtype="<i4").tobytes()
    )


LITDATA = json.dumps({"chunks": [{"chunk_bytes": 68}], "config": {}})
MDS = json.dumps({"shards": [{"column_encodings": ["ndarray"]}], "version": 2})


@pytest.mark.parametrize("dtype", [None, "int32", "uint16"])
@pytest.mark.parametrize(
    ("library", "name", "content", "index"),
    [
        ("litdata", "chunk-0-0.bin", chunk(3), LITDATA),
        ("litdata", "chunk-0-0.bin", chunk(5000), LITDATA),
        ("litdata", "renamed.bin", chunk(3), None),
        ("litdata", "chunk-0-0.zstd.bin", zstd.compress(chunk(3)), LITDATA),
        ("Mosaic", "shard.00000.mds", chunk(3, b'{"a": 1}'), MDS),
        ("Mosaic", "shard.00000.mds.zstd", zstd.compress(chunk(3, b"{}")), MDS),
        ("Mosaic", "renamed.bin", chunk(3, b"{}"), None),
        ("Lit-GPT", "train_0000000000.bin", b"LITPKDS" + struct.pack("<QBQ", 1, 8, 8) + bytes(range(16)), None),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_the_chunks_of_other_libraries_are_refused_by_name(library, name, content, index, dtype):
    path = write(f"data/{name}", content)
    if index:
        write("data/index.json", index)
    for given in ("data", ["data"], "data/*", path, sorted(Path("data").iterdir(), reverse=True)):
        with pytest.raises(DataError, match=f"is part of a data set in the format of {library}.*numpy.save"):
            module(Shards(given, dtype=dtype))


def test_ids_that_start_like_a_chunk_are_ids():
    ids = [2, 16, 20, 24, 5, 6, 7]
    assert split_ids(Shards(write("chunk-0-0.bin", np.array(ids, "<i4").tobytes()), dtype="int32")) == ids


@pytest.mark.parametrize(
    ("path", "option"), [("data/input_ids.npy", "ignore_masks"), ("data", "unchecked"), ("chunks", "unchecked")]
)
def test_a_run_that_began_before_the_refusal_goes_on_as_the_error_advises(path, option):
    """The run begins on copies that nothing gives away: a fingerprint goes by the bytes and not by the names."""
    ids, mask = masked(*NAMES[0])
    write("chunks/chunk-0-0.bin", chunk(3))
    files = {"data": [ids, mask], "chunks": ["chunks/chunk-0-0.bin"]}.get(path, [ids])
    copies = [write(f"copies/{number}.bin", Path(file).read_bytes()) for number, file in enumerate(files)]
    options = {"seq_len": 1, "batch_size": 1, "val_fraction": 0, "shuffle": True}
    dtype = "int32" if path == "chunks" else "uint16"
    batches = iter(
        (before := module(Shards(copies, dtype=dtype, unchecked=path == "chunks"), **options)).train_dataloader()
    )
    next(batches)
    state, following = before.state_dict(), rows(batches)
    with pytest.raises(DataError, match=re.escape(f"{option}=True.") + "$"):
        module(Shards(path, dtype=dtype), **options)
    (data := LMDataModule(Shards(path, dtype=dtype, **{option: True}), **options)).load_state_dict(state)
    assert rows(data.train_dataloader()) == following
