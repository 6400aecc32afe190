"""A callback that tracks where a run is within its step, so that the finished steps can be saved at any moment.

    step begins -> forward and backward -> optimizer -> step ends -> log, evaluate -> save -> on_save
    |                                      |_ signals wait _|                        |_ wait _|
    the random state is noted

Anywhere else a signal raises at once, like an error, and the unfinished step is dropped. Under DDP every process has
all the weights and knows the others' random states, so one that stops can save alone, and waits for no other.

Under FSDP or DeepSpeed only all processes together can save. So a signal is noted, and all raise at the next point at
which they compare notes: after a micro-batch, or after sampling, which a signal still interrupts at once.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from accelerate.utils import gather_object
from filelock import FileLock
from torch import Tensor
from transformers import Trainer, TrainerCallback

from fastmm.patches.trainer import reference
from fastmm.patches.trainer.failures import in_every_process, is_in_every_process
from fastmm.patches.trainer.recovery import output_dir, settings, sharded_state, writing
from fastmm.patches.trainer.recovery.peers import PeerWatch, ProcessLost
from fastmm.patches.trainer.recovery.signals import StopSignals
from fastmm.utils.logging import logger
from fastmm.utils.processes import SentError
from fastmm.utils.random_state import RandomState, get_random_state, keeping_random_state
from fastmm.utils.scoped import override_attr, override_attrs


class Guard(TrainerCallback):
    """Tracks one call of `train`, as its first callback, and writes its checkpoints."""

    def __init__(self, trainer: Trainer, signals: StopSignals, resumed: Path | None = None) -> None:
        self._trainer = trainer
        self._resumed = resumed  # the checkpoint that the run goes on from
        self._signals = signals
        self._processes = trainer.args.world_size
        self._process = trainer.args.process_index
        self._is_sharded = writing.is_sharded(trainer)
        self._folder = Path(trainer.args.output_dir)
        self._earlier_checkpoints = set(map(_identity, output_dir.checkpoints(self._folder)))
        self._overrides = ExitStack()
        self.peers = PeerWatch(signals.interrupt)

        self._random_states: list[RandomState] = []  # of each process, after the last finished step
        self._trainable: list[Tensor] = []
        self._values: dict[Tensor, Tensor] = {}  # each weight's own tensor when this step began, not a copy
        self._has_finished_a_step = False
        self._is_between_steps = True
        self._is_updating = False
        self._is_stopping = False
        self._unpublished: Path | None = None  # the checkpoint that awaits its `on_save` callbacks
        self._written: Path | None = None  # the last checkpoint whose `on_save` callbacks have begun

    @contextmanager
    def attached(self) -> Iterator["Guard"]:
        trainer = self._trainer
        load_best_model, determine_best_metric = trainer._load_best_model, trainer._determine_best_metric

        def save_if_best(*args: object, **kwargs: object) -> bool:
            """Ask for a checkpoint at each new best step. transformers can load the best only if one was due then."""
            is_best = determine_best_metric(*args, **kwargs)
            trainer.control.should_save |= is_best and trainer.args.load_best_model_at_end
            return is_best

        def replace_last_weights() -> None:
            self._has_finished_a_step = False
            load_best_model()

        last = _LastCallback(self)
        trainer.callback_handler.callbacks[:] = [self, *trainer.callback_handler.callbacks, last]
        with self.peers, self._overrides:
            self._overrides.callback(trainer.remove_callback, self)
            self._overrides.callback(trainer.remove_callback, last)
            self._override("fastmm_guard", self)
            self._override("_load_best_model", replace_last_weights)
            self._override("_determine_best_metric", save_if_best)
            self._signals.is_deferring = self._is_sharded
            if not trainer.is_deepspeed_enabled:  # which builds and restores the optimizer itself
                self._overrides.enter_context(settings.following_arguments(trainer))
            if trainer.is_fsdp_enabled:
                self._overrides.enter_context(sharded_state.correcting_fsdp())
            # A resumed run does not repeat an evaluation that was cut short, so training must not depend on its draws.
            self._override("_evaluate", keeping_random_state()(trainer._evaluate))
            yield self

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        trainer = self._trainer
        if not trainer.is_fsdp_enabled:
            self._trainable = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        for group in trainer.optimizer.param_groups:  # for checkpoints. A scheduler that follows a metric sets none.
            group.setdefault("initial_lr", group["lr"])
        if self._resumed is not None:
            settings.update_state(trainer, self._resumed)
            if trainer.is_deepspeed_enabled and hasattr(trainer, "fastmm"):  # its loading passes the trainer's by
                reference.restore_with_settings(trainer.fastmm, self._resumed)
        if trainer.accelerator.scaler is not None:  # a dropped step may have left it marked as unscaled
            trainer.accelerator.scaler._per_optimizer_states.clear()
        if trainer.state.global_step >= trainer.state.max_steps > 0:  # transformers would take one step more
            self._override("get_batch_samples", lambda *_: ([], None))
            trainer.control.should_training_stop = True

    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        self._leave_last_step()  # starting the data loader draws a number, in a resumed run too

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._leave_last_step()
        self._values = {weight: weight.data for weight in self._trainable}

    def on_substep_end(self, *args: object, **kwargs: object) -> None:
        self.stop_if_asked()

    def on_prediction_step(self, *args: object, **kwargs: object) -> None:
        self.stop_if_asked()

    def stop_if_asked(self, own_error: BaseException | None = None) -> None:
        """Raise a stop's exception if it was swallowed or deferred. Under sharding, every process must call this."""
        if not self._is_sharded or isinstance(self._signals.stop, ProcessLost):
            self._signals.raise_if_swallowed()
            return
        own = own_error or self._signals.stop
        for sent in filter(None, gather_object([own and SentError.of(own)])):
            raise in_every_process(own or sent.restored())

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Under sharding, let a signal or an error end this block at once, and then raise it in every process."""
        if not self._is_sharded:
            yield
            return
        self.stop_if_asked()
        fault = None
        try:
            with override_attr(self._signals, "is_deferring", False):
                yield
        except BaseException as error:  # noqa: BLE001
            fault = error
        self.stop_if_asked(fault)

    def begin_update(self) -> None:
        if not self._is_sharded:  # where the step is finished first: DeepSpeed has already updated the weights
            self.stop_if_asked()
        self._signals.hold()
        self._is_updating = True
        self._values = {}

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self._has_finished_a_step = self._is_between_steps = True
        self._note_random_states()
        self._is_updating = False
        self._signals.release()
        if self._is_sharded:
            self.stop_if_asked()

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self.peers.stop()
        gather_object([None])  # no process may end while another still watches it

    def save(self, checkpoint: Path, save: Callable[[], None]) -> None:
        """Write a checkpoint by way of the trainer's own `save`."""

        def fill(draft: Path) -> None:
            save()
            if self._is_stopping and not self._trainer.args.save_only_model:
                writing.wait_for_other_writers(self._trainer)
                if self._trainer.args.should_save:
                    writing.write_random_states(self._random_states, draft)

        self._signals.hold()  # they stay held if the writing fails, because the steps are then still unsaved
        is_alone = self._is_stopping and not self._is_sharded
        writing.write(self._trainer, checkpoint, fill, str(self._process) if is_alone else "all")
        if self._is_stopping:
            return
        self._unpublished = checkpoint
        if not (self._trainer.is_in_train and self._trainer.control.should_save):  # no `on_save` follows
            self.publish()
            self._signals.release()

    def on_save(self, *args: object, **kwargs: object) -> None:
        self._written = self._unpublished
        self._signals.release()

    def publish(self) -> None:
        checkpoint, self._unpublished = self._unpublished, None
        if checkpoint is not None:
            writing.publish(self._trainer, checkpoint)

    def save_finished_steps(self, cause: BaseException) -> None:
        """Save a checkpoint as an error or a signal ends the run. This never raises, which would hide that error."""
        if not self._is_sharded:
            self.peers.stop()
        for weight, value in self._values.items():  # a signal may have come while the reference's were swapped in
            weight.data = value
        if not self._has_finished_a_step or self._trainer.state.is_hyper_param_search:
            return
        self._is_stopping = True
        checkpoint = output_dir.checkpoint_of(self._folder, self._trainer.state.global_step)
        if self._is_sharded and not is_in_every_process(cause):
            if not self._is_saved(checkpoint):
                _tell(
                    "The steps since the last checkpoint are lost: shards can be saved only by all processes together."
                )
            return
        try:
            if self._processes > 1 and not self._is_sharded:
                self._save_alone(checkpoint)
            elif not all(gather_object([self._is_saved(checkpoint) or not self._trainer.args.should_save])):
                self._save_last(checkpoint)
        except Exception as error:  # noqa: BLE001
            _tell(f"{checkpoint} could not be saved before stopping: {error!r}. The model in memory has the weights.")
        else:
            _tell(self._advice(checkpoint))

    def _save_alone(self, checkpoint: Path) -> None:
        """Save under DDP without a barrier: the first process writes the checkpoint, and the others add their state."""
        args = self._trainer.args
        alone = [(args, "distributed_state", None), (args, "local_rank", -1)]  # transformers 4 goes by the second too
        with FileLock(self._folder / "_checkpoint.lock"), override_attrs(alone):
            if not self._is_saved(checkpoint):
                self._save_last(checkpoint)
                return
            for process_state in writing.process_states(self._trainer):
                process_state.write_to(checkpoint)

    def _save_last(self, checkpoint: Path) -> None:
        """Write the checkpoint of a stopping run. The user did not ask for it, so it rotates no other out."""
        trainer = self._trainer
        _tell(f"Stopping. The {trainer.state.global_step} finished steps are saved first.")
        is_earlier = _identity(checkpoint) in self._earlier_checkpoints and output_dir.fault_of(checkpoint) is None
        if is_earlier and trainer.args.should_save:
            _tell(f"{checkpoint} is from an earlier run, and moves to {_set_aside(checkpoint)}.")
        if checkpoint != self._written:
            trainer._save_checkpoint(trainer.model, None)
        try:
            if self._processes == 1:  # among several, a callback may wait for the others
                self._signals.settle()
                trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        except Exception as error:  # noqa: BLE001
            _tell(f"{checkpoint} may lack what an on_save callback adds, since one raised {error!r}.")
        finally:
            output_dir.marker_of(checkpoint).unlink(missing_ok=True)

    def _is_saved(self, checkpoint: Path) -> bool:
        return output_dir.fault_of(checkpoint) is None and _identity(checkpoint) not in self._earlier_checkpoints

    def _advice(self, checkpoint: Path) -> str:
        resume = True if output_dir.checkpoints(self._folder)[-1:] in ([], [checkpoint]) else str(checkpoint)
        advice = f"Saved {checkpoint} before stopping. Go on with trainer.train(resume_from_checkpoint={resume!r})."
        if self._is_updating:
            advice += " The error came during an update, so the result may differ a little from an unbroken run's."
        return advice

    def _leave_last_step(self) -> None:
        if self._is_between_steps:
            self._note_random_states()
            self._is_between_steps = False

    def _note_random_states(self) -> None:
        self._random_states = gather_object([get_random_state()])

    def _override(self, name: str, value: object) -> None:
        self._overrides.enter_context(override_attr(self._trainer, name, value))


class _LastCallback(TrainerCallback):
    """Tells the guard when all the other callbacks have had their turn."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self._guard.begin_update()

    def on_save(self, *args: object, **kwargs: object) -> None:
        self._guard.publish()


def _identity(checkpoint: Path) -> tuple[Path, int | None]:
    """The checkpoint's path and modification time, which tell it from a later one of the same step."""
    state = checkpoint / output_dir.STATE
    return checkpoint, state.stat().st_mtime_ns if state.exists() else None


def _set_aside(checkpoint: Path) -> Path:
    place = checkpoint
    while place.exists():
        place = place.with_name(f"earlier-{place.name}")
    return checkpoint.rename(place)


def _tell(message: str) -> None:
    with suppress(OSError):  # the signal may have ended the terminal, or the `tee` that the output went to
        logger.warning(message)
