"""What the first bytes of a file show about it, where its name may mislead."""

import codecs
import contextlib
import re
from collections.abc import Iterator

from lm_datamodule.base.storage import File
from lm_datamodule.reading.file_names import extensions
from lm_datamodule.reading.text import FileError, byte_buffers, is_utf8

HEAD_BYTES = 8192
WEB_PAGE = (
    "is a web page, and not the data that its name promises. Fetch the file itself: on GitHub or the Hub, its URL has "
    '"raw" or "resolve" in place of "blob". If the page asks you to log in, do that first.'
)

_IN_TEXT = bytes([*b"\a\b\t\n\v\f\r\x1b", *range(32, 256)])
_FIXES = {
    b"PAR1": 'It is Parquet: set format="parquet".',
    b"\x1f\x8b": "It is compressed: add .gz to its name.",
    b"\x28\xb5\x2f\xfd": "It is compressed: add .zst to its name.",
    b"BZh": "It is compressed: add .bz2 to its name.",
    b"\xfd7zXZ": "It is compressed: add .xz to its name.",
}
_HTML = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--(?:(?!-->).)*-->\s*)*<(!doctype\s+html|html|head|body)[\s>]",
    re.IGNORECASE | re.DOTALL,
)
_JSON_LINES = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"[^"\r\n]*"\s*:[^\r\n]*(\}\s*[\r\n]\s*\{\s*"|\}\s*\Z|[^\r\n]{4000})')


def head_of(file: File, size: int = HEAD_BYTES) -> bytes:
    """Return the file's first bytes, decompressed. If that fails, return none: the file's reader will report it."""
    if not (compression := extensions(file.name)[1]):
        return file.read(0, size)
    try:
        return next(byte_buffers(file, compression), b"")[:size]
    except FileError:
        return b""


def refuse_lfs_pointer(head: bytes) -> None:
    if head.startswith(b"version https://git-lfs.github.com/spec/") and b"\noid sha256:" in head[:1024]:
        raise FileError("is a Git LFS pointer, and not the file that it stands for. Run `git lfs pull` to fetch that.")


def is_web_page(head: bytes) -> bool:
    return _HTML.match(head) is not None


@contextlib.contextmanager
def blaming_a_web_page(file: File) -> Iterator[None]:
    """Give the true cause if a binary or compressed file cannot be read because it is a web page."""
    try:
        yield
    except FileError:
        if is_web_page(file.read(0, HEAD_BYTES)):
            raise FileError(WEB_PAGE) from None
        raise


def refuse_what_is_no_text(head: bytes, encoding: str, is_table: bool = False) -> None:
    head = head[:HEAD_BYTES]
    refuse_lfs_pointer(head)
    if is_table and is_web_page(head):
        raise FileError(WEB_PAGE)
    if not _count_controls(head):
        return
    if is_utf8(encoding) and (wide := _wide_encoding(head)):
        raise FileError(f'is not valid {encoding}. Set encoding="{wide}".')
    if is_binary(head, encoding):
        fix = next((fix for magic, fix in _FIXES.items() if head.startswith(magic)), None)
        raise FileError(f"is binary, and not text. {fix or 'Convert it to text, or use Shards if it holds token ids.'}")


def is_binary(head: bytes, encoding: str, by_any_nul: bool = False) -> bool:
    """Whether a file is binary, which text in a wrong encoding is not.

    With `by_any_nul`, one NUL decides, as in Git.
    """
    controls = _count_controls(head)
    if not controls or _wide_encoding(head):
        return False
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeError:
        return controls > len(head) // 32 or (by_any_nul and 0 in head)
    if by_any_nul:
        return "\0" in text
    return text.count("\0", 0, 1024) > max(1, min(len(text), 1024) // 4)


def is_plain_text(head: bytes) -> bool:
    return bool(head) and not _count_controls(head)


def is_json_lines(head: bytes) -> bool:
    """Whether the first line is an object that another follows, or that is alone, or that goes on past the head."""
    return _JSON_LINES.match(head) is not None


def has_several_json_lines(head: bytes) -> bool:
    return re.match(rb"(\xef\xbb\xbf)?\s*\{[^\r\n]*\}\s*[\r\n]\s*\{", head) is not None


def _count_controls(data: bytes) -> int:
    """Count the control bytes that text does not have."""
    return len(data.translate(None, _IN_TEXT))


def _wide_encoding(head: bytes) -> str | None:
    """Return the form of UTF-16 or UTF-32 that this is, if any. With no BOM, its NULs would pass for UTF-8."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-32" if head.startswith(codecs.BOM_UTF32_LE) else "utf-16"
    for name, letters, zeros in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        if zeros.count(0) > max(1, len(zeros) // 2) and _count_controls(letters) <= len(letters) // 32:
            return name
    return None
