"""Where the tokens, and the document boundaries, are in each kind of token file."""

import os
import re
import struct
import warnings
from dataclasses import dataclass, replace
from io import BytesIO

import numpy as np
import xxhash

from lm_datamodule.base.arrays import Array, Ints
from lm_datamodule.base.errors import DataError
from lm_datamodule.base.storage import File
from lm_datamodule.reading.file_names import TABLE_FORMATS, TOKEN_EXTENSIONS, extensions
from lm_datamodule.reading.first_bytes import HEAD_BYTES, WEB_PAGE, is_plain_text, is_web_page, refuse_lfs_pointer
from lm_datamodule.reading.shard_masks import usual_mask_location
from lm_datamodule.reading.text import FileError

LLMC_HEADER_BYTES = 1024
LLMC_FORMATS = {"<u2": (20240520, 1), "<u4": (20240801, 7)}
"""The magic number and the version, by dtype."""

_LLMC_OTHERS = {20240522: "evaluation", 20240326: "model", 20240803: "model", 20240328: "tokenizer"}
_LLMC_OTHERS |= {20240327: "state", 20240527: "state"}
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_MDS_NAME = re.compile(r"\.mds(\.\w+)?$")
_COMPRESSED_LITDATA_NAME = re.compile(r"chunk-\d+-\d+\.[\w:-]+\.bin$")
_SAMPLE_BYTES = 4096
_LARGEST_ID = 1 << 20  # of any vocabulary in use


@dataclass(frozen=True)
class ShardLayout:
    """What a token file holds: `count` tokens of `dtype`, from byte `offset`."""

    dtype: str
    offset: int
    count: int
    digest: str = ""
    """A hash of the dtype, the length, and 4 KiB each at the start, middle and end. Checkpoints store it."""


def index_location(location: str) -> str | None:
    """Return where the file's document index would be."""
    stem, extension = os.path.splitext(location)
    return {".bin": stem + ".idx", ".ds": location + ".index", ".BIN": stem + ".IDX"}.get(extension)


def token_files(files: list[File]) -> list[File]:
    """Return the token files among a folder's files. An index goes with its token file."""
    kept = [file for file in files if extensions(file.name)[0] in TOKEN_EXTENSIONS]
    known = {place(file.name) for file in kept for place in (str, index_location, usual_mask_location)}
    known |= {file.name + ".metadata" for file in kept}
    others = [file.name for file in files if file.name not in known]
    if others and kept:
        warnings.warn(
            f"{len(others)} file(s) are not named as token files ({', '.join(TOKEN_EXTENSIONS)}) and are left out, "
            f"such as {others[0]}. To use them, give them in a list; to silence this, use a glob.",
            stacklevel=2,
        )
    return kept or files


def read_layout(file: File, index: File | None, dtype: str | None, unchecked: bool = False) -> ShardLayout:
    """Find the tokens in a file. Raise if it is no token file, is cut short, or is not of `dtype`."""
    head = _read_head(file)
    if not unchecked:
        _refuse_other_formats(file, head, dtype)
    if extensions(file.name)[0] in TABLE_FORMATS and not (dtype or "").endswith("int8"):
        raise DataError(
            f"{file.name} is a table, and not a token file. Read it with Text, or with Tokenized if its rows hold ids."
        )
    if extensions(file.name)[1]:
        raise DataError(f"{file.name} is compressed, and token files are read in place. Decompress it first.")
    if index is not None:
        layout = _megatron_layout(index) if _is_megatron(index) else _datatrove_layout(file, index)
    elif head.startswith(b"\x93NUMPY"):
        layout = _numpy_layout(file, BytesIO(head))
    else:
        layout = _llmc_layout(file, head) or _headerless_layout(file, head, dtype)
    size = layout.offset + layout.count * np.dtype(layout.dtype).itemsize
    if size != file.size:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, but {layout.count:,} tokens of {np.dtype(layout.dtype).name} "
            f"take {size:,}. It is cut short, overlong or of another dtype: check it, or fetch it again."
        )
    if dtype is not None and layout.count and np.dtype(layout.dtype).name != dtype:
        raise DataError(f"{file.name} says that it holds {np.dtype(layout.dtype).name}, not {dtype}. Leave dtype out.")
    return replace(layout, digest=_sample_digest(file, layout, head))


def _refuse_other_formats(file: File, head: bytes, dtype: str | None) -> None:
    """Refuse what would pass for bare ids, or would get an error that blames something else."""
    way_on = " A run that began by reading it as ids goes on with unchecked=True." if dtype else ""
    if library := _library_of(file, head):
        raise DataError(
            f"{file.name} is part of a data set in the format of {library}, whose chunks hold headers as well as ids. "
            f"Read its items with that library, and write their ids to a new folder with numpy.save.{way_on}"
        )
    if is_web_page(head) and not (dtype or "").endswith("int8"):  # a model of bytes may train on one
        raise DataError(f"{file.name} {WEB_PAGE}{way_on}")


def _library_of(file: File, head: bytes) -> str | None:
    """Return the library that wrote a file, if that is a chunk or the index of some chunks."""
    name = os.path.basename(file.name)
    if head.startswith(b"LITPKDS"):
        return "Lit-GPT's PackedDataset"
    if _MDS_NAME.search(name) or (name == "index.json" and b'"column_encodings"' in head):
        return "Mosaic's streaming (MDS)"
    is_compressed = _COMPRESSED_LITDATA_NAME.match(name) and head.startswith(b"\x28\xb5\x2f\xfd")
    if is_compressed or (name == "index.json" and b'"chunk_bytes"' in head):
        return "litdata"
    if (gap := _gap_after_item_edges(file, head)) is not None:
        return "Mosaic's streaming (MDS)" if gap else "litdata"
    return None


def _gap_after_item_edges(file: File, head: bytes) -> int | None:
    """Return the bytes between a chunk's header and its first item, or None if the file has no such header.

    The header is a count of items and then their edges, of which the last is the end of the file. Only MDS has a gap,
    which holds its settings.
    """
    count = int.from_bytes(head[:4], "little")
    end = 4 * (count + 2)
    if not count or end > file.size:
        return None
    edges = np.frombuffer(head[4:end], "<u4").astype(np.int64)
    are_edges = edges[0] >= end and (np.diff(edges) >= 0).all()
    return int(edges[0]) - end if are_edges and _integer_before(file, end, size=4) == file.size else None


def _sample_digest(file: File, layout: ShardLayout, head: bytes) -> str:
    digest, size = xxhash.xxh3_128(f"{layout.dtype} {layout.count}".encode()), file.size
    for start in (layout.offset, (layout.offset + size) // 2, max(layout.offset, size - _SAMPLE_BYTES)):
        stop = min(size, start + _SAMPLE_BYTES)
        digest.update(head[start:stop] if stop <= len(head) else file.read(start, stop))
    return digest.hexdigest()


def document_starts(index: File, layout: ShardLayout) -> Ints:
    """Return the first token of each document that has any."""
    data = index.read(0, index.size)
    if _is_megatron(index):
        # After its header come each sequence's length and offset, and then each document's first sequence.
        *_, sequences, documents = _MEGATRON_HEADER.unpack_from(data)
        lengths = np.frombuffer(data, "<i4", sequences, _MEGATRON_HEADER.size)
        edges = np.append(0, np.cumsum(lengths, dtype=np.int64))
        first_sequences = np.frombuffer(data, "<i8", documents, _MEGATRON_HEADER.size + 12 * sequences)
        starts = edges[first_sequences.clip(0, sequences)]
    else:
        starts = np.frombuffer(data, "<u8").astype(np.int64)
    if (np.diff(starts) < 0).any():
        raise DataError(f"{index.name} is damaged: its documents are out of order. Fetch or write it again.")
    return np.union1d([0], starts[starts < layout.count])


def _is_megatron(index: File) -> bool:
    return index.name.lower().endswith(".idx")


def _read_head(file: File) -> bytes:
    head = file.read(0, HEAD_BYTES)
    try:
        refuse_lfs_pointer(head)
    except FileError as error:
        raise DataError(f"{file.name} {error.problem}") from None
    return head


def _llmc_layout(file: File, head: bytes) -> ShardLayout | None:
    magic, version, count = struct.unpack_from("<iii", head.ljust(12, b"\0"))
    if magic in _LLMC_OTHERS:
        raise DataError(f"{file.name} is an llm.c {_LLMC_OTHERS[magic]} file, not tokens. Leave it out with a glob.")
    for dtype, (known, wanted) in LLMC_FORMATS.items():
        if magic == known:
            if version != wanted:
                raise DataError(f"{file.name} has llm.c version {version}, not {wanted}. Write it again.")
            return ShardLayout(dtype, LLMC_HEADER_BYTES, count)
    return None


def _headerless_layout(file: File, head: bytes, dtype: str | None) -> ShardLayout:
    if head.startswith((b"MMIDIDX", b"PK\x03\x04")):
        raise DataError(f"{file.name} is an index or an archive. Name the token file itself.")
    if dtype is None and len(head) >= 64 and is_plain_text(head):
        raise DataError(f'{file.name} is text. Read it with Text, or set format="lines" if each line is an id.')
    if dtype is None and file.size:
        raise DataError(
            f"{file.name} has no known header (its magic number would be {int.from_bytes(head[:4], 'little')}). "
            'If it holds bare token ids, set dtype, such as "uint16" for nanoGPT files. Otherwise it is damaged.'
        )
    kind = np.dtype(dtype or "uint16").newbyteorder("<")
    if (size := _apparent_id_size(head, kind.itemsize)) != kind.itemsize:
        first = np.frombuffer(head, kind, 6).tolist()
        raise DataError(
            f"{file.name} seems to hold ids of {8 * size} bits: as {dtype} it starts {first}. "
            f'Set dtype="uint{8 * size}". If those ids are right, save them with numpy.save, whose header says so.'
        )
    return ShardLayout(kind.str, 0, -(-file.size // kind.itemsize))


def _apparent_id_size(head: bytes, given: int) -> int:
    """Return the bytes of an id, going by the first ids. That is `given`, unless they plainly have another size."""

    def values(size: int) -> Array:
        return np.frombuffer(head, f"<u{size}", len(head) // size)

    # Cut into halves, wide ids give varied values with zeros, or nearly zeros, between them.
    for size in (8, 4):
        ids = values(size)
        is_plausible = size > given > 1 and len(ids) >= 8 and 0 < ids.max() < _LARGEST_ID
        if is_plausible and len(np.unique(ids & 0xFFFF)) > 4 * len(np.unique(ids >> 16)):
            return size
    # Joined in pairs, narrow ids give huge values whose upper halves vary too.
    ids = values(given)
    is_mostly_huge = 2 * np.count_nonzero(ids >= _LARGEST_ID) >= len(ids) >= 8
    if is_mostly_huge and len(np.unique(ids >> 4 * given)) > 4:
        return _apparent_id_size(head, given // 2)
    return given


def _numpy_layout(file: File, head: BytesIO) -> ShardLayout:
    try:
        version, _ = np.lib.format.read_magic(head)
        read_header = np.lib.format.read_array_header_1_0 if version == 1 else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read_header(head)
    except Exception as error:
        raise DataError(f"{file.name} has a damaged NumPy header ({error}). Write it again.") from None
    if dtype.kind not in "iu" or (by_column and len(shape) > 1):
        found = "in Fortran order" if dtype.kind in "iu" else f"of {dtype}"
        raise DataError(f"{file.name} is an array {found}. Save whole numbers in C order.")
    return ShardLayout(dtype.str, head.tell(), int(np.prod(shape)))


def _megatron_layout(index: File) -> ShardLayout:
    head = _read_head(index).ljust(_MEGATRON_HEADER.size)
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack_from(head)
    is_whole = index.size >= _MEGATRON_HEADER.size + 12 * sequences + 8 * documents
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in _MEGATRON_DTYPES or not is_whole:
        raise DataError(f"{index.name} is not a whole Megatron index of token ids. Fetch or write it again.")
    dtype = _MEGATRON_DTYPES[code]
    if not sequences:
        return ShardLayout(dtype, 0, 0)
    last_length = _integer_before(index, _MEGATRON_HEADER.size + 4 * sequences, size=4)
    last_offset = _integer_before(index, _MEGATRON_HEADER.size + 12 * sequences, size=8)
    return ShardLayout(dtype, 0, last_offset // np.dtype(dtype).itemsize + last_length)


def _datatrove_layout(file: File, index: File) -> ShardLayout:
    if index.size < HEAD_BYTES:
        _read_head(index)  # it may be a pointer
    if index.size % 8:
        raise DataError(f"{index.name} is not a whole datatrove index. Fetch or write it again.")
    count = _integer_before(index, index.size, size=8) if index.size else 0
    return ShardLayout("<u4" if file.size > 2 * count else "<u2", 0, count)


def _integer_before(file: File, end: int, size: int) -> int:
    return int.from_bytes(file.read(end - size, end), "little")
