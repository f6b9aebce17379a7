"""Lightning's fit loop, one iteration a batch. This is the only file that reaches into Lightning's private parts.

The stock loop saves before it validates, counts optimizer steps, and guesses on a resume where a checkpoint fell.
Here an iteration is: update, validation, `on_report`, the epoch's end, and only then whatever saves.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.loops import _FitLoop
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_rlhf.common import UserError, require
from lit_rlhf.common.seeding import seed_globals
from lit_rlhf.fast.allocator import release_freed_memory
from lit_rlhf.models.loading.sources import with_moved_models
from lit_rlhf.records import Batch, Report
from lit_rlhf.run.checkpoint import read_checkpoint
from lit_rlhf.run.signals import stop_request

# Callbacks that stop or save get these hooks late, once the others have had their say.
_DEFERRED_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
_ON_THE_BAR = ("train/reward", "train/kl", "train/loss", "val/score")


class IterationLoop(_FitLoop):
    @property
    def module(self) -> Any:
        return self.trainer.lightning_module

    def run(self) -> None:
        if getattr(self.module, "fit_loop", None) is not IterationLoop:
            super().run()  # the Trainer has moved on to another model
            return
        self.setup_data()
        progress, stopper = self.module.progress, self.module.stopper
        if self.skip and progress.notified_callbacks is None:
            return
        self.reset()
        progress.start()
        stopper.trainer = self.trainer
        watching = self.trainer.optimizers[0].register_step_pre_hook(
            lambda *_: setattr(progress, "mid_update", True)
        )
        try:
            with watching, self._intercepting():
                self._fit()
        except BaseException as error:
            self.rescue(error)
            self.module.close()  # Lightning calls no `teardown` after an error
            raise
        finally:
            stopper.trainer, stop_request.number = None, 0

    def _fit(self) -> None:
        progress = self.module.progress
        self._call("on_train_start")
        if progress.step == 0 and progress.validated_step is None:
            self.module._before_training()
            self.validate()
            self._deferred.clear()  # as after Lightning's sanity check, nothing stops or saves by it
            self._conclude()
        elif progress.notified_callbacks is not None:
            # The run stopped between a step's update and its report.
            self.trainer.should_stop |= progress.report.final
            progress.report.final |= self._is_over
            self._conclude()
        while not self.done:
            self._run_epoch()
        if not progress.report.final:  # a callback stopped the run after the report
            progress.report = Report(progress.step, final=True)
            self._conclude()
        self._call("on_train_end")

    def rescue(self, error: BaseException) -> None:
        """Whatever ends a run first saves its last finished step."""
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if hasattr(callback, "save_last_step"):
                callback.save_last_step(self.trainer, self.module, error)

    def _run_epoch(self) -> None:
        self._schedule()
        self.on_advance_start()
        for batch in self._combined_loader.flattened[0]:  # type: ignore[union-attr]
            self._train(batch)
            ended = self._conclude(in_epoch=True)
            if self.module.ranks.any(self.trainer.received_sigterm):
                raise SIGTERMException(128 + signal.SIGTERM)
            if ended:
                self.epoch_progress.increment_completed()
                return

    def _schedule(self) -> float:
        """Set the coming iteration's learning rate, and the step at which Lightning's monitors log it."""
        progress = self.module.progress
        self.epoch_loop._batches_that_stepped = progress.step + 1
        return self.module.learner.set_learning_rates(self.module.lr_scale)

    def _train(self, batch: Batch) -> None:
        trainer, module, progress = self.trainer, self.module, self.module.progress
        index, batches = progress.step % progress.steps_per_epoch, self.epoch_loop.batch_progress
        _set_count(batches.current, index + 1)
        batches.is_last_batch = index + 1 == progress.steps_per_epoch
        trainer._logger_connector._first_loop_iter = False  # or `self.log` would restart its means
        batch = module._on_before_batch_transfer(module.batch_for_step(batch))
        batch = call._call_strategy_hook(trainer, "batch_to_device", batch)
        self._schedule()
        answer = self._call("on_train_batch_start", batch, index)
        require(
            answer != -1,
            "on_train_batch_start cannot skip batches, because the step number decides each batch.",
        )

        progress.report = report = Report(progress.step + 1)
        seed_globals(module.seed, "step", report.step, module.ranks.rank)
        report.metrics["train/lr"] = self._schedule()  # a callback may have changed lr_scale
        with module.phase("step"):
            outputs = call._call_strategy_hook(trainer, "training_step", batch, index)
        module.end_step()
        _count_steps(trainer, report.step)
        progress.step, progress.notified_callbacks = report.step, []
        progress.mid_update = False

        self._publish()
        if outputs is None and "train/loss" in report.metrics:
            outputs = torch.tensor(report.metrics["train/loss"])
        outputs = {"loss": outputs.detach()} if torch.is_tensor(outputs) else outputs or {}
        self._call("on_train_batch_end", outputs, batch, index)

    def validate(self) -> None:
        """Put this step's validation in the report, unless it has had one."""
        trainer, module, report = self.trainer, self.module, self.module.report
        if module.progress.validated_step == report.step:
            return
        module.progress.validated_step = report.step
        if not module.validates:
            return
        try:
            with module.phase("validate"):
                trainer.validating, module.evaluation = True, None
                self.epoch_loop.val_loop.run()
                trainer.training, trainer._logger_connector._first_loop_iter = True, False
                report.validation = module.evaluation or module.evaluate()
                release_freed_memory()  # its tensors have other sizes than training's, and leave holes
        except BaseException:
            module.progress.validated_step = None
            raise
        report.metrics |= {f"val/{name}": value for name, value in report.validation.metrics.items()}

    def _conclude(self, *, in_epoch: bool = False) -> bool:
        """All that follows an update. Returns whether the epoch has ended."""
        module, report = self.module, self.module.report
        if report.step % module.val_every == 0:
            self.validate()
        self._call_deferred(EarlyStopping)
        if report.final or (in_epoch and self._is_over):
            report.final = True
            self.validate()
            module._after_training()
        module.progress.tick()
        self._call_on_report(saving=False)
        self._call_deferred(EarlyStopping)
        if ended := in_epoch and (self.epoch_loop.batch_progress.is_last_batch or self._is_over):
            self._end_epoch()
        notified, module.progress.notified_callbacks = module.progress.notified_callbacks, None
        try:
            self._call_deferred(Checkpoint)
            self._call_on_report(saving=True)
        except BaseException:
            callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
            if any(getattr(each, "logged_step", report.step) != report.step for each in callbacks):
                module.progress.notified_callbacks = notified
            raise
        finally:
            for logger in self.trainer.loggers:
                logger.log_metrics(report.metrics, step=report.step)
        return ended

    @property
    def _is_over(self) -> bool:
        progress = self.module.progress
        return progress.step == progress.total_steps or (self.trainer.should_stop and self._can_stop_early)

    def _end_epoch(self) -> None:
        connector = self.trainer._logger_connector
        connector.epoch_end_reached()
        self.epoch_progress.increment_processed()
        self.epoch_loop.batch_progress.is_last_batch = False  # or ModelCheckpoint would wait for a validation
        self._call("on_train_epoch_end")
        connector.on_epoch_end()
        connector.update_train_epoch_metrics()
        self._call_deferred(EarlyStopping)

    # Hooks and logs

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Queue the hooks of the callbacks that stop or save, and turn what `self.log` gives into the report."""
        self._deferred: list[tuple[Callback, Callable[[], None]]] = []

        def defer(callback: Callback, hook: Callable[..., None], *arguments: Any) -> None:
            self._deferred.append((callback, partial(hook, *arguments)))

        patches: list[tuple[Any, str, Any]] = [
            (callback, name, partial(defer, callback, getattr(callback, name)))
            for callback in self.trainer.callbacks  # type: ignore[attr-defined]
            if isinstance(callback, Checkpoint | EarlyStopping)
            for name in _DEFERRED_HOOKS
        ]
        with _patched([*patches, (self.trainer._logger_connector, "log_metrics", self._take_logged)]):
            yield

    def _take_logged(self, metrics: dict[str, Any], step: int | None = None) -> None:
        for name in metrics.keys() - self.module.report.metrics.keys() - {"step"}:
            self.module.report.metrics[name] = float(metrics[name])

    def _publish(self) -> None:
        """Bring the report and Lightning's own dictionaries of metrics up to date with each other."""
        connector = self.trainer._logger_connector
        results = self._results
        metrics = self.module.report.metrics
        logged = results.metrics(on_step=True)
        self._take_logged(logged["log"])
        for result in results.values():
            result._forward_cache = None  # or it would be logged again at every later step
        connector._callback_metrics |= logged["callback"] | {
            name: torch.tensor(x) for name, x in metrics.items()
        }
        connector._progress_bar_metrics |= logged["pbar"] | {
            name: metrics[name] for name in _ON_THE_BAR if name in metrics
        }

    def _call(self, hook: str, *arguments: Any) -> Any:
        call._call_callback_hooks(self.trainer, hook, *arguments)
        return call._call_lightning_module_hook(self.trainer, hook, *arguments)

    def _call_on_report(self, *, saving: bool) -> None:
        progress = self.module.progress
        before = list(progress.notified_callbacks or ())  # the run stopped and resumed
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if not hasattr(callback, "on_report") or isinstance(callback, Checkpoint) != saving:
                continue
            if callback.state_key in before:
                before.remove(callback.state_key)
                continue
            self.module._current_fx_name = "on_train_batch_end"  # which lets it call `self.log`
            with progress.profiler.profile(f"[Callback]{callback.state_key}.on_report"):
                callback.on_report(self.trainer, self.module, self.module.report)
            if progress.notified_callbacks is not None:
                progress.notified_callbacks.append(callback.state_key)
        self.module._current_fx_name = None
        self._publish()

    def _call_deferred(self, kind: type[Callback]) -> None:
        self._publish()
        hooks = [hook for callback, hook in self._deferred if isinstance(callback, kind)]
        self._deferred = [each for each in self._deferred if not isinstance(each[0], kind)]
        # Under manual optimization ModelCheckpoint ignores train_time_interval.
        self.module.automatic_optimization = True
        try:
            for hook in hooks:
                hook()
        finally:
            self.module.automatic_optimization = False


@contextmanager
def _patched(patches: list[tuple[Any, str, Any]]) -> Iterator[None]:
    for owner, method, replacement in patches:
        setattr(owner, method, replacement)
    try:
        yield
    finally:
        for owner, method, _ in patches:
            vars(owner).pop(method, None)


def install_loop(trainer: Trainer) -> None:
    trainer.fit_loop.__class__ = IterationLoop  # in place, as it holds the Trainer's limits and data
    trainer.num_sanity_val_steps = 0  # the validation at step 0 is one
    trainer.check_val_every_n_epoch = None  # which makes monitors check at each validation
    trainer._checkpoint_connector.__class__ = _Announcing
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for flag in ("_check_on_train_epoch_end", "_save_on_train_epoch_end"):
            if getattr(callback, flag, False) is None:
                setattr(callback, flag, not monitors_validation(callback))
        if isinstance(callback, Checkpoint) and hasattr(callback, "on_report"):  # a run folder
            trainer._checkpoint_connector.__class__ = _WithoutStrayCheckpoints
            trainer._signal_connector.__class__ = _WithoutHandlers


def _configure_checkpoint_callbacks(connector: Any, enable_checkpointing: bool) -> None:
    """Let a run folder stand beside `enable_checkpointing=False`, which then only turns Lightning's own saving off."""
    savers = connector.trainer.checkpoint_callbacks
    if not savers or not all(hasattr(each, "on_report") for each in savers):
        _configure_as_lightning_does(connector, enable_checkpointing)


# A Trainer makes this check in its constructor, before any hook of ours could run.
_configure_as_lightning_does = _CallbackConnector._configure_checkpoint_callbacks
_CallbackConnector._configure_checkpoint_callbacks = _configure_checkpoint_callbacks  # type: ignore[method-assign,assignment]


class _Announcing(_CheckpointConnector):
    """Lightning sets the data and the model up before it opens the checkpoint that they must fit."""

    def _select_ckpt_path(self, *args: Any, **kwargs: Any) -> Any:
        path = super()._select_ckpt_path(*args, **kwargs)
        if hasattr(module := self.trainer.lightning_module, "expect"):
            checkpoint = None
            with suppress(UserError):  # loading it will say what is wrong, on all ranks
                checkpoint = with_moved_models(read_checkpoint(path), path) if path else None
            module.expect(checkpoint)  # type: ignore[operator]
        return path


class _WithoutStrayCheckpoints(_Announcing):
    """Under SLURM, Lightning would resume any hpc_ckpt_*.ckpt in the working directory, whichever run left it."""

    _hpc_resume_path = None


class _WithoutHandlers(_SignalConnector):
    """Lightning's would stop one rank alone, save in mid-iteration, or exit with 0."""

    def register_signal_handlers(self) -> None:
        self.received_sigterm = False


def monitors_validation(callback: Callback) -> bool:
    return "val" in str(getattr(callback, "monitor", ""))


def drop_tuner(trainer: Any) -> None:
    """A `Tuner` that fails leaves its callback in the Trainer."""
    trainer.callbacks = [each for each in trainer.callbacks if not getattr(each, "_early_exit", False)]


def _set_count(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count


def _count_steps(trainer: Trainer, step: int) -> None:
    """`global_step` counts iterations, not optimizer steps, of which PPO takes several."""
    loop = trainer.fit_loop.epoch_loop
    loop.manual_optimization.optim_step_progress.total.completed = step
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop._batches_that_stepped = step
    _set_count(loop.batch_progress.total, step)


def set_position(trainer: Trainer, step: int, steps_per_epoch: int) -> None:
    """Put the fit loop at `step`, as if it had just begun there. The batches follow from the step."""
    _count_steps(trainer, step)
    epoch = step // steps_per_epoch
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        epoch = min(epoch, trainer.max_epochs)  # a run past its limit is simply over; Lightning would raise
    _set_count(trainer.fit_loop.epoch_progress.total, epoch)
    _set_count(trainer.fit_loop.epoch_progress.current, epoch)


def step_optimizer(strategy: Strategy, clip: Callable[[], None]) -> None:
    """`clip` runs where Lightning clips: after unscaling, and after the `on_before_optimizer_step` hooks."""
    with _patched([(strategy.precision_plugin, "_clip_gradients", lambda *_, **__: clip())]):
        strategy.optimizer_step(strategy.optimizers[0], lambda: None)


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What `Trainer.save_checkpoint` would write. Writing it ourselves lets all ranks learn of a failure."""
    return trainer._checkpoint_connector.dump_checkpoint()


def configure_ddp(strategy: DDPStrategy) -> None:
    """Let a model leave weights unused, as poolers and a critic's LM head do.

    It also stops DDP from rearranging its buckets after the first step, which would change the order of
    additions on a resume.
    """
    strategy._ddp_kwargs.setdefault("find_unused_parameters", True)
    strategy._ddp_kwargs.setdefault("broadcast_buffers", False)
    strategy._ddp_kwargs.setdefault("gradient_as_bucket_view", True)  # or each gradient is held twice


def module_from(kind: Any, checkpoint: dict[str, Any], strict: bool | None, options: dict[str, Any]) -> Any:
    """The rest of `load_from_checkpoint`, whose own reader takes no folder."""
    return _load_state(kind, checkpoint, strict, **options)
