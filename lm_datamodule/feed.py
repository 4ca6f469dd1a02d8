"""The core: open data, its loaders, and the run that says where training stands. It knows no Trainer."""

import copy
import dataclasses
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from lm_datamodule import config
from lm_datamodule.base.errors import ConfigError, ResumeError
from lm_datamodule.loading.schedule_slice import ScheduleSlice
from lm_datamodule.options import Options
from lm_datamodule.order.batching import START, Cursor
from lm_datamodule.order.counter import BatchCounter
from lm_datamodule.order.plan import Topology
from lm_datamodule.resume.conventions import context_for, conventions_for
from lm_datamodule.resume.fingerprints import vocabulary_change
from lm_datamodule.resume.names import with_todays_names
from lm_datamodule.resume.restore import new_run, refuse_missed_skips, restored_run
from lm_datamodule.resume.run import Run
from lm_datamodule.resume.run_schedule import RunSchedule, plan_of
from lm_datamodule.resume.state import current_state, vocabulary_in
from lm_datamodule.sources.backends import source_from
from lm_datamodule.sources.checks import check_room
from lm_datamodule.sources.context import OpenContext
from lm_datamodule.sources.eval_sets import with_eval_sets
from lm_datamodule.sources.open_data import OpenData
from lm_datamodule.sources.source import Source
from lm_datamodule.sources.vocabulary import Vocabulary

if TYPE_CHECKING:  # the loaders import torch, which only the commands that train should wait for
    from lm_datamodule.loading.loader import EvalLoader, Loader, TrainLoader
    from lm_datamodule.loading.prompts import PromptLoader


class Loop(NamedTuple):
    """What a training loader needs for one loop over it."""

    start: Cursor
    schedule_slices: list[ScheduleSlice]
    """The rest of the epoch."""
    counter: BatchCounter


class Feed:
    """A source and its options, opened on first use. The DataModule, `TransformersTrainer` and the commands use one."""

    def __init__(self, source: Any, **options: Any) -> None:
        if isinstance(options.get("eval_sets"), Source):
            raise ConfigError('eval_sets takes sources by name, as in eval_sets={"wiki": Text("wiki.txt")}.')
        self.options = Options(**options | {"eval_sets": config.as_mapping(options.get("eval_sets"), resolve=True)})
        self.source = source_from(config.as_mapping(source, resolve=True) if isinstance(source, Mapping) else source)
        self.source.check_options(self.options)
        self.options = with_eval_sets(self.options, self.source)
        self.context = OpenContext.of(self.source, self.options)
        self.batch_size = self.options.batch_size
        self._data: OpenData | None = None
        self._eval_data: OpenData | None = None
        self._run: Run | None = None
        self._held_state: dict[str, Any] | None = None
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaders": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loaders=weakref.WeakSet())

    # The data

    @property
    def data(self) -> OpenData:
        """The data is opened on first use, and again for a state whose run has other conventions."""
        if self._data is None:
            self._data = self.data_for(self._held_state)
        return self._data

    def data_for(self, state: Mapping[str, Any] | None) -> OpenData:
        """The data as the run of this state has it, or as a new run would."""
        context = context_for(self.context, state)
        data = self._data if self._data and self._data.context.conventions == context.conventions else None
        if state is not None and self.source.is_mix:  # it takes open data to know a source under a new name
            if data is None and not self.source.members.keys() <= {stored["name"] for stored in state["sources"]}:
                data = OpenData(context, conventions_for(context, None))
            state = state if data is None else with_todays_names(state, data)
        conventions = conventions_for(context, state)
        return data if data is not None and data.conventions == conventions else OpenData(context, conventions)

    @property
    def eval_data(self) -> OpenData:
        """The data with the splits that the model trained with. See `evaluate_as`."""
        return self._eval_data or self.data

    @property
    def vocabulary(self) -> Vocabulary:
        """Known without encoding anything."""
        return self._run_context.vocabulary

    @property
    def _run_context(self) -> OpenContext:
        """The context of the open data, or else the one that it will be opened with."""
        return self._data.context if self._data else context_for(self.context, self._held_state)

    @property
    def eval_sets(self) -> Mapping[str, Source]:
        return self.options.eval_sets or {}

    @property
    def sources(self) -> list[Source]:
        """The run's source, and each evaluation set."""
        return [self.source, *self.eval_sets.values()]

    @property
    def needs_its_own_loss(self) -> bool:
        """Whether a language model's own loss would be wrong, as it is for the rejected sides of pairs."""
        return not all(member.has_next_token_loss for source in self.sources for member in source.members.values())

    def prepare(self, ray_address: str | None = None) -> OpenData:
        """Encode what the cache lacks: here, or on the Ray cluster at that address."""
        if ray_address is None:
            return self.data
        from lm_datamodule.encoding.ray_runner import ray_runner

        with ray_runner(ray_address) as runner, self.context.running_on(runner):
            return self.data

    def prompt(self, question: Any, member: str | None) -> list[int]:
        members = self.source.members
        found = [name for name in members if members[name].has_prompts and member in (None, name)]
        if len(found) != 1:
            problem = f"prompt() needs one QA or Chat source and finds {len(found)}."
            raise ConfigError(f"{problem} In a Mix, name it with source=.")
        context = self._run_context
        conventions = self._data.conventions if self._data else conventions_for(context, self._held_state)
        return members[found[0]].prompt_ids(question, dataclasses.replace(context, conventions=conventions[found[0]]))

    # The loaders

    def train_loader(self) -> "TrainLoader":
        from lm_datamodule.loading.loader import TrainLoader

        self._loaders.add(loader := TrainLoader(self.data, self.batch_size))
        return loader

    def eval_loader(self, name: str, predicting: bool = False) -> "EvalLoader":
        """`name` is that of a split or of an evaluation set."""
        from lm_datamodule.loading.loader import EvalLoader

        self._loaders.add(loader := EvalLoader(self.eval_data, name, self.batch_size, predicting))
        return loader

    def prompt_loader(self, name: str) -> "PromptLoader":
        from lm_datamodule.loading.prompts import PromptLoader

        return PromptLoader(*self.eval_data.split_called(name), self.batch_size)

    def close_loaders(self, training_too: bool = True) -> None:
        """End their worker processes."""
        from lm_datamodule.loading.loader import EvalLoader

        for loader in self._loaders:
            if training_too or isinstance(loader, EvalLoader):
                loader.close()

    # The run

    def open_run(self) -> Run:
        """On first use, the run starts from the state that is held, or else anew."""
        if self._held_state is not None:
            self._restore(self._held_state)
        elif self._run is None:
            self.start_over()
        assert self._run is not None
        return self._run

    @property
    def run(self) -> Run:
        """The run that `open_run` gives. The first use opens the data, and can raise a ResumeError."""
        return self.open_run()

    @property
    def has_run(self) -> bool:
        return self._run is not None

    @property
    def has_state(self) -> bool:
        return self._run is not None or self._held_state is not None

    @property
    def may_restart(self) -> bool:
        return self.options.on_change == "restart"

    @property
    def has_plan(self) -> bool:
        """Whether epochs can differ in length, or the run can come to an end of its own."""
        return bool(self.options.max_tokens or self.options.phases or self.options.skip or self.source.has_caps)

    def epoch_batches(self, topology: Topology, cursor: Cursor | None = None) -> int:
        """Count the batches of the whole epoch that is under way, or that `cursor` is in."""
        if self.has_plan:
            return self.run.run_schedule(topology, cursor).epoch_batches
        return plan_of(self.data, topology, 0).usual_epoch_batches

    def start_over(self, start: Cursor = START) -> None:
        """A new run from the first row, whatever state was held. `start` may carry a step and an epoch."""
        self._replace_run(new_run(self._data_to_train_on(None), start))

    def begin_loop(self, topology: Topology, cursor: Cursor | None = None) -> Loop:
        """A loop from where the run stands, or from a trainer's own `cursor`. See `Run.run_schedule`."""
        run_schedule, counter = self.run.begin_loop(topology, cursor)
        return self._loop(run_schedule, counter)

    def look_ahead(self, topology: Topology) -> Loop:
        """A loop that shows the coming batches and moves nothing."""
        return self._loop(self.run.run_schedule(topology, self.run.cursor), BatchCounter())

    # The state

    def state_dict(self, cursor: Cursor | None = None) -> dict[str, Any]:
        """At `cursor`, or else at the last whole optimizer step."""
        if self._held_state is not None:
            return copy.deepcopy(self._held_state)
        return self.run.state(cursor or self.run.step_start)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Before there is a run, the state is only held: evaluation may follow, which allows other training data."""
        state = copy.deepcopy(current_state(state))
        if self._run is None:
            self._held_state = state
            self._data, self._eval_data = self._data and self.data_for(state), None
        else:
            self._restore(state)

    def evaluate_as(self, state: Mapping[str, Any] | None) -> None:
        """Evaluate on the splits of the run that this checkpoint's state is from. None goes back to this feed's own."""
        saved = None if state is None else current_state(state)
        self.check_evaluable(saved)
        self._eval_data = None if saved is None else self.data_for(saved)

    def check_evaluable(self, state: Mapping[str, Any] | None = None) -> None:
        """A model can be evaluated on any data with its vocabulary. By default `state` is the one that is held."""
        saved = state or self._held_state
        if saved is None:
            return
        vocabulary = context_for(self.context, saved).vocabulary
        if not vocabulary.agrees_with(*vocabulary_in(saved)):
            change = vocabulary_change(saved["vocabulary"], vocabulary)
            raise ResumeError(
                f"The checkpoint cannot be evaluated on this data: {change}. Use the one it trained with."
            )

    def _restore(self, state: Mapping[str, Any]) -> None:
        run = restored_run(state, self._data_to_train_on(state), self.may_restart)
        refuse_missed_skips(run, self.options.skips)
        self._replace_run(run)

    def _loop(self, run_schedule: RunSchedule, counter: BatchCounter) -> Loop:
        accumulated_rows = max(0, run_schedule.start.consumed - self.run.step_start.consumed)
        schedule_slices = []
        for (cursor, batching), batches in run_schedule.step_schedule.between(
            run_schedule.start.batches, run_schedule.epoch_end.batches
        ):
            schedule_slices.append(
                ScheduleSlice(self.data, run_schedule.schedule, cursor, batching, batches, accumulated_rows)
            )
            accumulated_rows = 0
        return Loop(run_schedule.start, schedule_slices, counter)

    def _replace_run(self, run: Run) -> None:
        if self._run is not None:
            self._run.end_loop()
        self._run, self._data = run, run.data
        self._held_state = self._eval_data = None

    def _data_to_train_on(self, state: Mapping[str, Any] | None) -> OpenData:
        data = self.data_for(state)
        check_room(data.splits("train"), self.context.cache, self.options.cache_bytes)
        return data
