"""The read stats of all parts of a split, added up."""

from collections import Counter
from collections.abc import Iterator, Sequence

from lm_datamodule.base.errors import DataError
from lm_datamodule.cache.entry import Entry
from lm_datamodule.reading.carried import merged_kinds
from lm_datamodule.reading.inputs import InputPart
from lm_datamodule.reading.read_stats import LISTED, Count, Note, ReadStats

_COUNTED: dict[Count, tuple[str, str]] = {
    "filtered": ("row", "left out by filters"),
    "dropped by transform": ("row", "dropped by transform"),
    "added by transform": ("row", "added by transform"),
    "empty": ("row", "left out as empty"),
    "empty fields": ("row", "with an empty field in the template"),
    "surrogates": ("row", "with half of a surrogate pair, which became U+FFFD"),
    "cut prompts": ("answer", "trained without the end of the generation prompt, which the finished turn lacks"),
    "opening replies": ("chat", "that the assistant opens, with no loss on that message"),
    "unshared": ("pair", "with no prompt, since the sides share hardly a word at their start"),
    "same sides": ("pair", "with the same reply on both sides"),
    "empty questions": ("row", "with an empty question"),
}


def lines_before(part: InputPart, entries: Sequence[Entry], number: int) -> int:
    """Count the lines of the file's earlier parts, whose entries come just before `number`. A stream has none."""
    return 0 if part.is_streamed else sum(entry.manifest["lines"] for entry in entries[number - part.index : number])


class TotalReadStats:
    """What encoding some inputs left out or changed."""

    def __init__(self, chunks: Sequence[list[InputPart]], entries: Sequence[Entry]) -> None:
        of_parts = [
            (number, chunks[number][int(origin)], ReadStats.from_stored(stored))
            for number, entry in enumerate(entries)
            for origin, stored in entry.manifest["tallies"].items()
        ]
        self.bad_files: dict[str, str] = {}
        """The message about each, by its name."""
        for _, part, stats in of_parts:
            if stats.bad_file is not None:
                self.bad_files.setdefault(part.input.name, part.input.name + stats.bad_file)
        self.counts: Counter[Count] = Counter()
        self.carried_kinds = merged_kinds(stats.kinds for _, _, stats in of_parts)
        total = ReadStats()
        for _, _, stats in of_parts:
            total.add(stats)
        self.unread = total.unread
        self.bad_records: list[str] = []
        self.spelt: str | None = None
        """A special token that the data spells, and where."""
        for number, part, stats in (found for found in of_parts if found[1].input.name not in self.bad_files):
            self.counts.update(stats.counts)
            for line, problem in sorted(stats.bad_records):
                if part.is_streamed and (start := entries[number].manifest["start"]):  # counting would read the file
                    self.bad_records.append(f"{part.input.name}, line {line} after byte {start}: {problem}")
                else:
                    self.bad_records.append(
                        f"{part.input.place(lines_before(part, entries, number) + line)}: {problem}"
                    )
            if stats.spelt and not self.spelt:
                self.spelt = f"{stats.spelt} in {part.input.name}"

    def add(self, other: "TotalReadStats") -> None:
        self.bad_files |= other.bad_files
        self.counts.update(other.counts)
        self.bad_records += other.bad_records[: LISTED - len(self.bad_records)]
        self.spelt = self.spelt or other.spelt

    def refuse_mostly_bad(self, files: int, documents: int) -> None:
        """So much is not a few flaws, but a wrong option or the wrong data."""
        for bad, count, unit, messages in (
            (len(self.bad_files), files, "files", list(self.bad_files.values())),
            (self.counts["bad"], self.counts["rows"], "rows", self.bad_records),
        ):
            if 2 * bad > count or (bad and not documents):
                raise DataError(f"{bad:,} of {count:,} {unit} are bad, which is too many to skip. First: {messages[0]}")

    def notes(self) -> Iterator[Note]:
        if self.bad_files:
            yield Note(len(self.bad_files), "file", "left out as bad", list(self.bad_files.values()))
        if self.counts["bad"]:
            yield Note(self.counts["bad"], "row", "left out as bad", self.bad_records)
        yield from (Note(self.counts[name], *words) for name, words in _COUNTED.items() if self.counts[name])
        for kind, names in self.unread.items():
            yield Note(len(names), kind, f"not read: {', '.join(names)}")
        if self.spelt:
            yield Note(self.counts["spelt"], "document", "with a special token's spelling kept as text", [self.spelt])
