"""The option `eval_sets`: sources that never train. Each is opened by itself, with nothing held out of it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from lm_datamodule.base.errors import ConfigError, DataError, brief
from lm_datamodule.corpus.splits import SPLITS
from lm_datamodule.options import Options
from lm_datamodule.sources.backends import source_from
from lm_datamodule.sources.context import OpenContext, new_conventions
from lm_datamodule.sources.source import Source
from lm_datamodule.sources.tables import TableSource

_SPLITTING = ("val_path", "test_path", "val_split", "test_split", "split_by")


def with_eval_sets(options: Options, source: Source) -> Options:
    """The options with a checked source for each of `eval_sets`, which may have been a mapping."""
    if options.eval_sets is None:
        return options
    sets = {}
    for name, given in options.eval_sets.items():
        with naming(name):
            sets[name] = _checked(name, source_from(given), source, options)
    return dataclasses.replace(options, eval_sets=sets or None)


def set_contexts(context: OpenContext) -> Mapping[str, OpenContext]:
    """Return what each set is opened with. Refuse one with another vocabulary, before anything is encoded."""
    found = {}
    for name, source in (context.options.eval_sets or {}).items():
        options = _of_a_set(context.options, source)
        # A set takes the tokenizer's name as training does, unless only the set has chats.
        is_only_chat = source.has_chats and not context.source.has_chats
        conventions = new_conventions(source, options) if is_only_chat else context.conventions
        found[name] = dataclasses.replace(
            context, source=source, options=options, conventions=conventions, is_eval_set=True
        )
        with naming(name):
            vocabulary = source.vocabulary(found[name])
            if not context.vocabulary.agrees_with(vocabulary.size, vocabulary.id_hash):
                raise ConfigError(
                    f"its vocabulary ({vocabulary.size} ids) is not the run's ({context.vocabulary.size}), so one id "
                    "would mean two things. Give them one tokenizer, or the same characters."
                )
    return found


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Say in an error which set it is about."""
    try:
        yield
    except (ConfigError, DataError) as error:
        error.args = (f'Evaluation set "{name}": {error}',)
        raise


def _of_a_set(options: Options, source: Source) -> Options:
    nothing_held_out: dict[str, Any] = {"val_fraction": 0, "test_fraction": 0, "eval_sets": None}
    loss_unit = options.loss_unit if source.has_examples else "target"
    return dataclasses.replace(options, **nothing_held_out, loss_unit=loss_unit, phases=None, allow_overlap=True)


def _checked(name: str, given: Source, run: Source, options: Options) -> Source:
    if not name or name in SPLITS:
        raise ConfigError(f"the name {brief(name)} is empty or that of a split. Choose another.")
    if given.is_mix:
        raise ConfigError("it is a Mix. Make each of its sources a set.")
    if given.is_streamed:
        raise ConfigError("a stream cannot be evaluated whole. Leave out stream, and name fewer files if need be.")
    for option in (option for option in _SPLITTING if getattr(given, option, None) is not None):
        raise ConfigError(f"it is evaluated whole, so {option} has no effect. Give its data as path, or name a split.")
    if isinstance(given, TableSource) and given.has_named_splits and given.split is None:
        raise ConfigError('say which split of its data set is evaluated, as in split="test".')
    if options.batch_format == "tuple":
        raise ConfigError('batch_format="tuple" cannot say which set a batch is of. Use "dict" or "hf".')
    given.check_options(_of_a_set(options, given))
    sources = [given, *run.members.values()]
    is_mixed = any(s.is_encoded_already for s in sources) and any(s.has_default_tokenizer for s in sources)
    if is_mixed and options.tokenizer is None:
        raise ConfigError("Set tokenizer. With both token ids and text, it must be the one that wrote the ids.")
    return given
