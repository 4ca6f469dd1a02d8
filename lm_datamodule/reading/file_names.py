"""What the name of a file says that it holds."""

from typing import Literal

from lm_datamodule.reading.text import DECOMPRESSORS

Format = Literal["text", "jsonl", "json", "csv", "tsv", "tsv-unquoted", "parquet", "arrow"]

TABLE_FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv"}
TABLE_FORMATS |= {".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow"}
BINARY_TABLES = ("parquet", "arrow")
TOKEN_EXTENSIONS = (".bin", ".npy", ".ds", ".txt")
NOT_TEXT = (".7z", ".bin", ".doc", ".docx", ".npy", ".pdf", ".rtf", ".tar", ".tgz", ".xls", ".xlsx", ".zip")


def extensions(name: str) -> tuple[str, str]:
    """The extension that gives the format, and the one that gives the compression, if any."""
    stem, last = _split(name.lower())
    return (_split(stem)[1], last) if last in DECOMPRESSORS else (last, "")


def format_of(name: str) -> Format:
    return TABLE_FORMATS.get(extensions(name)[0], "text")


def _split(name: str) -> tuple[str, str]:
    """As `os.path.splitext`, which is too slow for a folder of a million files."""
    stem, dot, last = name.rpartition(".")
    return (stem, dot + last) if stem and "/" not in last and "\\" not in last else (name, "")
