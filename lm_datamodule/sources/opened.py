"""What a single source gives back when it is opened: its splits, and its fingerprint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lm_datamodule.base.arrays import Ints, ragged
from lm_datamodule.cache.entry import Arrays
from lm_datamodule.corpus.indexed_corpus import FileFingerprints, IndexedCorpus
from lm_datamodule.corpus.split_tokens import SplitTokens
from lm_datamodule.corpus.splits import Split
from lm_datamodule.order.shuffle import Locality
from lm_datamodule.reading.read_stats import Note
from lm_datamodule.rows.block import SourceRows

if TYPE_CHECKING:
    from lm_datamodule.sources.groups import StreamGroups


@dataclass(frozen=True)
class OpenSplit:
    """One split of a single source: its rows, and the documents and files that they are cut from."""

    rows: SourceRows
    indexed_corpus: IndexedCorpus
    tokens: SplitTokens
    """The split's documents, before any is cut or dropped."""
    truncated: int = 0
    dropped: int = 0
    empty_answers: int = 0
    unanswered: int = 0
    """The dropped examples that have no target at any length."""
    targets: int = 0
    lost_targets: int = 0
    seq_len_needed: int = 0
    """These three are as in `Flaws`."""
    locality: Locality | None = None
    """How a shuffle keeps its reads close together. None means that it need not."""
    groups: "StreamGroups | None" = None
    """A stream's tokens are in these, and not in `indexed_corpus` or `tokens`."""

    @property
    def pass_rows(self) -> int:
        """The rows of one pass. For a stream that is an estimate, for which its first groups are encoded."""
        return self.rows.count if self.groups is None else self.groups.pass_rows

    @property
    def sample(self) -> "OpenSplit":
        """What to measure: all of this, or a stream's first group."""
        return self.holding(0)[0]

    def holding(self, row: int) -> tuple["OpenSplit", int]:
        """Return what has the tokens of that row (this, or one of a stream's groups), and the row's number there."""
        return (self, row) if self.groups is None else self.groups.holding(row)

    def documents(self, index: Arrays) -> Ints:
        """The numbers of those that have a token in the split. `index` is the corpus's."""
        return ragged(*self.tokens.documents(index["starts"]))

    def example_starts(self, index: Arrays) -> Ints:
        """Return the first document of each example in the split. A template may divide a chat, or a pair's side."""
        documents = self.documents(index)
        return documents[index["opens_example"][documents]] if "opens_example" in index else documents

    def record_starts(self, index: Arrays) -> Ints:
        """Return the first document of each record in the split. A chat or a pair may have several."""
        documents = self.documents(index)
        return documents[index["opens_record"][documents]] if "opens_record" in index else documents


@dataclass(frozen=True)
class OpenSource:
    """A single source, opened."""

    splits: dict[Split, OpenSplit]
    fingerprint: dict[str, Any]
    """Everything but the files that decides the training rows. Checkpoints store it."""
    file_fingerprints: dict[str, FileFingerprints] = field(default_factory=dict)
    """What a resume may compare beyond that, by kind."""
    corrections: dict[int, str] = field(default_factory=dict)
    """What has changed in this source's encoding, by the last version of the state that is from before the change."""
    whole_path: list[str] | None = None
    """The value of `path` that would read its folder as state version 1 did, if that is not how it is read now."""
    cardless_path: str | None = None
    """The one that would pass over the card of its folder, as state version 2 did, if a card has decided."""
    is_divided: bool = False
    """A card or the names in its folder keep some data out of training. Before state version 3, they kept out less."""
    idle_options: Sequence[str] = ()
    """The options in `fingerprint` that do nothing to these files. State version 1 may hold any value for them."""
    notes: Sequence[Note] = ()
    may_overlap_itself: bool = False
    """A split key may be both in a fraction that it holds out and in its training split."""

    @property
    def train(self) -> OpenSplit:
        return self.splits["train"]
