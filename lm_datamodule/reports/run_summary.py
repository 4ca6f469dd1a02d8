"""What a whole run takes from each source, and in which shapes. Nothing is walked step by step."""

import itertools
from collections import Counter
from dataclasses import dataclass

import numpy as np

from lm_datamodule.base.arrays import Ints
from lm_datamodule.base.errors import printable
from lm_datamodule.corpus.split_tokens import SplitTokens
from lm_datamodule.order.batching import Cursor
from lm_datamodule.order.step_schedule import ScheduleSegment
from lm_datamodule.resume.run_schedule import RunSchedule
from lm_datamodule.sources.open_data import OpenData

SOURCE_HEADINGS = ("source", "tokens", "of all", "of loss", "passes", "bytes/token")
PHASE_HEADINGS = ("from step", "steps", "after tokens", "batch_size", "seq_len")
_SAMPLES, _SAMPLE_TOKENS = 16, 1 << 14


@dataclass(frozen=True)
class SourceUse:
    """What a run takes from one source."""

    source: str
    tokens: int
    """The tokens trained on, padding included."""
    token_share: float
    loss_share: float
    """Its share of all the run's targets."""
    passes: float
    """How often the run goes over the source's rows, skipped rows included."""
    bytes_per_token: float | None
    """An estimate from a sample, or None where the bytes of tokens are not known."""

    def cells(self) -> list[str]:
        size = "-" if self.bytes_per_token is None else f"{self.bytes_per_token:.2f}"
        shares = f"{self.token_share:.1%}", f"{self.loss_share:.1%}"
        return [printable(self.source), f"{self.tokens:,}", *shares, f"{self.passes:.2f}", size]


@dataclass(frozen=True)
class PhaseSummary:
    """The optimizer steps of a run that have one shape."""

    first_step: int
    steps: int
    after_tokens: int
    batch_size: int
    seq_len: int

    def cells(self) -> list[str]:
        return [f"{value:,}" for value in vars(self).values()]


@dataclass(frozen=True)
class RunSummary:
    """A run from step 0 to the end that `max_tokens` or `max_passes` gives it, or else its first epoch."""

    steps: int
    tokens: int
    has_end: bool
    sources: list[SourceUse]
    phases: list[PhaseSummary]
    shares: list[tuple[int, dict[str, float]]]
    """Each source's share of rows, from each number of tokens on."""

    @property
    def heading(self) -> str:
        subject = "The run" if self.has_end else "The first epoch"
        return f"{subject}: {self.tokens:,} tokens in {self.steps:,} optimizer steps"


def summarise_run(data: OpenData, run_schedule: RunSchedule, targets_per_row: dict[str, float]) -> RunSummary:
    end = run_schedule.step_schedule.end or run_schedule.epoch_end
    segments = list(run_schedule.step_schedule.between(0, end.batches))
    trained: Counter[str] = Counter()
    for (start, batching), batches in segments:
        trained.update(run_schedule.schedule.rows_given(start.consumed + batches * batching.global_batch))
        trained.subtract(run_schedule.schedule.rows_given(start.consumed))
    given, token_bytes = run_schedule.schedule.rows_given(end.consumed), data.vocabulary.token_bytes()
    targets = {name: trained[name] * targets_per_row[name] for name in data.members}
    sources = [
        SourceUse(
            source=name,
            tokens=trained[name] * data.row_tokens,
            token_share=trained[name] / max(1, trained.total()),
            loss_share=targets[name] / (sum(targets.values()) or 1),
            passes=given.get(name, 0) / max(1, member.train.pass_rows),
            bytes_per_token=_bytes_per_token(member.train.sample.tokens, token_bytes),
        )
        for name, member in data.members.items()
    ]
    phases = _phases([segment for segment, _ in segments], end, data.options.seq_len)
    shares = _shares(run_schedule, segments) or [(0, dict.fromkeys(data.members, 1.0))]
    return RunSummary(end.step, end.tokens, run_schedule.step_schedule.end is not None, sources, phases, shares)


def _phases(segments: list[ScheduleSegment], end: Cursor, seq_len: int) -> list[PhaseSummary]:
    def shape_of(segment: ScheduleSegment) -> tuple[int, int]:
        return segment.batching.batch_size, seq_len // segment.batching.parts

    firsts = [next(group) for _, group in itertools.groupby(segments, shape_of)]
    stops = [*(segment.start.step for segment in firsts[1:]), end.step]
    return [
        PhaseSummary(first.start.step, stop - first.start.step, first.start.tokens, *shape_of(first))
        for first, stop in zip(firsts, stops)
    ]


def _shares(
    run_schedule: RunSchedule, segments: list[tuple[ScheduleSegment, int]]
) -> list[tuple[int, dict[str, float]]]:
    """Return the shares of each change of weights, with the tokens after which it takes effect."""
    shares = {}
    for change in run_schedule.schedule.changes:
        for (start, batching), batches in segments:
            rows = change["position"] - start.consumed
            if rows < batches * batching.global_batch:
                total = sum(change["weights"].values())
                tokens = start.tokens + max(0, rows) * batching.seq_len
                shares[tokens] = {name: weight / total for name, weight in change["weights"].items()}
                break
    return list(shares.items())


def _bytes_per_token(tokens: SplitTokens, token_bytes: Ints | None) -> float | None:
    if token_bytes is None or not tokens.size:
        return None
    starts = range(0, tokens.size, max(_SAMPLE_TOKENS, tokens.size // _SAMPLES))
    ids = np.concatenate([tokens.read(start, min(start + _SAMPLE_TOKENS, tokens.size)) for start in starts])
    return float(token_bytes[ids].mean())
