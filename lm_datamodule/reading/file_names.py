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
    last = _extension(name)
    return (_extension(name[: -len(last)]), last) if last in DECOMPRESSORS else (last, "")


def format_of(name: str) -> Format:
    return TABLE_FORMATS.get(extensions(name)[0], "text")


def _extension(name: str) -> str:
    """`os.path.splitext` is too slow for a folder of a million files."""
    last = name[name.rfind(".") :]
    return last.lower() if last.startswith(".") and "/" not in last and "\\" not in last else ""
