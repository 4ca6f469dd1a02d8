"""What the name of a file says that it holds."""

import re
from typing import Literal

from lm_datamodule.reading.text import DECOMPRESSORS

Format = Literal["text", "jsonl", "json", "csv", "tsv", "tsv-unquoted", "parquet", "arrow"]

TABLE_FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv"}
TABLE_FORMATS |= {".tsv": "tsv", ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow"}
_USUAL = {*TABLE_FORMATS, ".txt", ".md"}
BINARY_TABLES = ("parquet", "arrow")
TOKEN_EXTENSIONS = (".bin", ".npy", ".ds", ".txt")
ARCHIVES = (".7z", ".rar", ".tar", ".tgz", ".zip")
NOT_TEXT = (*ARCHIVES, ".bin", ".doc", ".docx", ".npy", ".pdf", ".rtf", ".xls", ".xlsx")
_CARDS = re.compile(
    r"""( (?P<prose>readme|licen[cs]e|copying|notice|citation|changelog|authors|datasheet|(dataset|data)_card
                |contributing|code_of_conduct|requirements)
                ([-_.][a-z0-9.-]{1,12})?? (\.(md|txt|rst|cff|bib|html|pdf))?
             | (md5|sha1|sha256|check)sums?(\.txt)? | [^/]+\.(crc|md5|sha256)
             | _success | _(common_)?metadata | _(started|committed)_[^/]+
             | dataset_(infos?|dict)\.json | state\.json | cache-[0-9a-f]{16}[^/]*\.arrow
             | meta\.pkl | data\.yaml | thumbs\.db | desktop\.ini )$""",
    re.VERBOSE | re.IGNORECASE,
)
PROSE = ("", ".md", ".txt", ".rst", ".cff", ".bib", ".html", ".pdf", ".0")
BINARY = {*NOT_TEXT, ".ckpt", ".gif", ".jpeg", ".jpg", ".png", ".pt", ".pyc", ".safetensors", ".so", ".webp"}
BINARY |= {".flac", ".h5", ".mp3", ".mp4", ".npz", ".onnx", ".pkl", ".pth", ".wav"}
INDEXES = (".idx", ".ds.index", ".ds.loss", ".ds.metadata")
CODE = re.compile(
    r"\.(py[ix]?|ipynb|[cm]?[jt]sx?|c|cc|cpp|cu|h|hpp|cs|java|kt|scala|go|rs|rb|php|pl|lua|r|jl|swift|sql"
    r"|sh|bash|bat|ps1|ya?ml|toml|cfg|ini|mk|cmake)$",
    re.IGNORECASE,
)


def is_card(name: str, extension: str) -> bool:
    """Whether a file is about the data, such as a README. A table is data even if it is called "license"."""
    found = _CARDS.match(name, name.rfind("/") + 1)
    is_named_so = found is not None and (found["prose"] is None or extension in PROSE)
    return is_named_so or "_temporary/" in name or "_delta_log/" in name or "__MACOSX/" in name


def is_named_as_data(name: str) -> bool:
    """Return whether a name is that of a table or of a .txt file."""
    return extensions(name)[0] in (*TABLE_FORMATS, ".txt")


def extensions(name: str) -> tuple[str, str]:
    """Return the extension that gives the format, and the one that gives the compression, if any."""
    last = name[name.rfind(".") :]
    if last in _USUAL:  # a fast path, for folders of very many files
        return last, ""
    last = _extension(name)
    return (_extension(name[: -len(last)]), last) if last in DECOMPRESSORS else (last, "")


def _extension(name: str) -> str:
    """Return the last extension in lower case. `os.path.splitext` is too slow for a folder of a million files."""
    last = name[name.rfind(".") :]
    return last.lower() if last.startswith(".") and "/" not in last and "\\" not in last else ""
