"""Rows for a terminal. Control characters in the corpus are spelt out, so they cannot steer it."""

from lm_datamodule.base.errors import printable
from lm_datamodule.reports.summary import near
from lm_datamodule.reports.text_runs import Kind
from lm_datamodule.reports.trace import TracedRow

_COLOURS: dict[Kind, str] = {"loss": "32", "masked": "90", "boundary": "1;35", "padding": "34", "remark": "1;31"}
_PLACES_SHOWN = 3


def shown(kind: Kind, text: str) -> str:
    return {"boundary": " ┃ ", "padding": f" [{text}]", "remark": f"[{text}]"}.get(kind, text)


def _styled(kind: Kind, text: str, colour: bool) -> str:
    text = printable(shown(kind, text))
    if colour:
        return f"\x1b[{_COLOURS[kind]}m{text}\x1b[0m"
    return f"⟦{text}⟧" if kind == "masked" else text


def legend(colour: bool) -> str:
    loss, masked = _styled("loss", "loss", colour), _styled("masked", "no loss", colour)
    return f"{loss}  {masked} {_styled('boundary', '', colour)}boundary"


def origin(row: TracedRow, most: int | None = _PLACES_SHOWN) -> str:
    """Describe where a row came from, with at most so many of its places."""
    if row.row is None:
        return f"{printable(row.source)}: this source has since changed or left the Mix"
    places = [printable(near(str(place))) for place in row.places[:most]]
    more = f"; and {len(row.places) - len(places)} more" if len(row.places) > len(places) else ""
    part = "" if row.part is None else f", part {row.part}"
    return f"{printable(row.source)}, row {row.row}{part}: {'; '.join(places)}{more}"


def row_text(runs: list[tuple[Kind, str]], colour: bool) -> str:
    return "".join(_styled(kind, text, colour) for kind, text in runs)
