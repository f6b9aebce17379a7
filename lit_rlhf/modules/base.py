"""The base of every method: its options, its parts, and the Lightning hooks that join them."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning import LightningModule
from torch.optim import Optimizer

from lit_rlhf.common import (
    Count,
    NonNegative,
    Positive,
    Whole,
    as_list,
    check_options,
    delegated,
    local_path,
    require,
)
from lit_rlhf.common.secrets import scrub_command_line
from lit_rlhf.common.seeding import run_seed, seed_globals
from lit_rlhf.data.images import with_pictures
from lit_rlhf.fast.allocator import keep_freed_memory, unmap_freed_memory
from lit_rlhf.fast.attention import avoid_cudnn_attention
from lit_rlhf.fast.recomputing import checkpoint_blocks
from lit_rlhf.fast.switch import FastPaths
from lit_rlhf.migration.checkpoints import migrate
from lit_rlhf.migration.targets import targets_changed
from lit_rlhf.models.actor import Actor, ActorSettings, Sampling
from lit_rlhf.models.balancing import BalancingLoss
from lit_rlhf.models.causal import CausalActor
from lit_rlhf.models.chat import clock
from lit_rlhf.models.export import export_into
from lit_rlhf.models.families import build_actor, require_writer
from lit_rlhf.models.generation import Asking, respond
from lit_rlhf.models.layers import blocks
from lit_rlhf.models.loading.loaded import Lora, Model
from lit_rlhf.models.loading.loader import Loader
from lit_rlhf.models.loading.pretrained import Pretrained
from lit_rlhf.models.loading.quantization import Quantize
from lit_rlhf.models.loading.sources import Sources, with_moved_models
from lit_rlhf.models.sharding import unsharded
from lit_rlhf.models.text import Side
from lit_rlhf.modules.defaults import Defaults, LearningRates
from lit_rlhf.modules.hparams import (
    ACTOR_SETTINGS,
    NEVER_STORED_AS_GIVEN,
    changed_options,
    scoring_options,
    shareable_hparams,
    store_shareable_hparams,
    with_secrets,
)
from lit_rlhf.modules.reference import Reference
from lit_rlhf.records import Batch, Evaluation, Example, Prompt, Report, task_name
from lit_rlhf.rollouts.sampler import LocalSampler
from lit_rlhf.run.checkpoint import KEY, is_checkpoint, read_checkpoint
from lit_rlhf.training import loop, preflight
from lit_rlhf.training.batching import MicroBatcher
from lit_rlhf.training.checkpointing import (
    Checkpointer,
    require_same_on_all_ranks,
    require_same_run,
    require_same_weights,
)
from lit_rlhf.training.learner import Learner, LossTerms, Optimization
from lit_rlhf.training.memory import (
    Footprint,
    Workload,
    explaining_memory,
    plan_memory,
    report_memory,
    rows_within,
)
from lit_rlhf.training.notices import notices_of
from lit_rlhf.training.optimizers import Schedule
from lit_rlhf.training.passes import FrozenModel, Passes
from lit_rlhf.training.plugins import FSDP2Strategy, install_plugins
from lit_rlhf.training.precision import Dtypes, check_precision
from lit_rlhf.training.progress import Progress
from lit_rlhf.training.ranks import Ranks, ranks_of
from lit_rlhf.training.stopping import Stopper

log = logging.getLogger("lit_rlhf")

Opener = Callable[[str], Pretrained]
"""Gives a part of the module, `model` or `critic`, from its source or from a checkpoint."""


class TuningModule(LightningModule, ABC):
    """One Lightning batch is one iteration. The direct children are the networks that train: `actor`, by default."""

    actor: Actor
    # These parts are made once a Trainer has placed the networks: see `_connect`.
    batcher: MicroBatcher
    learner: Learner
    passes: Passes
    frozen_reference: FrozenModel

    data_module = "PromptDataModule"
    fit_loop = loop.IterationLoop
    needs_responses = has_rewards = False
    default_lr = LearningRates(whole=1e-5, lora=3e-4)
    without_options: ClassVar[tuple[str, ...]] = ()  # those below that do not apply to a subclass

    report: Report = delegated("progress.report")
    elapsed: float = delegated("progress.elapsed")
    total_steps: int | None = delegated("progress.total_steps")
    steps_per_epoch: int = delegated("progress.steps_per_epoch")
    reference: Any = delegated("_reference.network")
    pretrained: str = delegated("loader.pretrained")
    lora: dict[str, Any] | None = delegated("loader.lora")
    sources: Sources = delegated("loader.sources")

    def __init__(
        self,
        pretrained: Model,
        *,
        tokenizer: Any = None,
        revision: str | None = None,
        lora: Lora | None = None,
        quantize: Quantize | None = None,
        lr: NonNegative | None = None,
        optimizer: str = "adamw",
        optimizer_args: dict[str, Any] | None = None,
        schedule: Schedule = "constant",
        warmup_steps: Whole | NonNegative = 0,
        max_grad_norm: Positive | None = 1.0,
        micro_batch_size: Count | None = None,
        micro_batch_tokens: Count | None = None,
        gradient_checkpointing: bool | None = None,
        attn_implementation: str | None = None,
        fast_paths: bool = True,
        trust_remote_code: bool = False,
        val_every: Count = 50,
        prompt_template: str | None = None,
        system_prompt: str | None = None,
        chat: bool | None = None,
        chat_template: str | Path | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        keep_special_tokens: bool | None = None,
        as_sentence: bool | None = None,
        max_prompt_tokens: int | None = None,
        truncate: Side | None = None,
        max_new_tokens: int | None = None,
        stop: str | list[str] | None = None,
        stop_after: int | None = None,
        rollout_batch_size: Count = 128,
        rollout_batch_tokens: Count | None = None,
        sharded_generation: bool = False,
        compile_decoding: bool = False,
        router_aux_loss_coef: NonNegative | None = None,
    ) -> None:
        """Options of every module. Unset templates and stop strings are those that the model was tuned with.

        Args:
            pretrained: The starting model: a hub name, an export, a checkpoint, a run's folder or a loaded model.
            tokenizer: A name or, in Python, a loaded tokenizer. Default: the starting model's own.
            revision: The branch, tag or commit of a starting model on the hub.
            lora: Train LoRA adapters and freeze the rest: true, a mapping or, in Python, a LoraConfig. The keys are `r`
                (8), `alpha` (2 r) and `target_modules` (each linear layer in the text model's blocks that peft can
                merge and load again, but for routers) and, as in peft, `use_rslora`, `use_dora`, `modules_to_save`,
                `trainable_token_indices`, `ensure_weight_tying`, `target_parameters` (for a mixture's experts),
                `exclude_modules`, `layers_to_transform`, `layers_pattern`, `rank_pattern`, `alpha_pattern` and
                `init_lora_weights`.
            quantize: Hold the frozen weights under LoRA in 8bit or 4bit. Default: as a starting adapter had them.
            lr: The learning rate. Default: the method's own, which is higher under LoRA.
            optimizer: adamw, adam, sgd, adafactor, or an optimizer's import path.
            optimizer_args: The optimizer's other arguments, such as betas or weight_decay (0 by default).
            schedule: The learning rate after the warm-up. linear and cosine reach 0 at the step or epoch limit.
            warmup_steps: Iterations over which the learning rate rises.
            max_grad_norm: Each network's gradient is clipped to this norm.
            micro_batch_size: Rows per backward pass on one device, for gradient accumulation. It saves memory, and
                does not change the gradient. Default: what fits.
            micro_batch_tokens: Like micro_batch_size, but counted in tokens, with prompts and padding.
            gradient_checkpointing: Recompute activations in the backward pass, to save memory. Default: only if the
                longest row would not fit otherwise.
            attn_implementation: As in transformers, such as flash_attention_2 or eager. Default: sdpa.
            fast_paths: With false, every model runs as plain transformers does, without our kernels and patches.
            trust_remote_code: Run code that comes with a model.
            val_every: Iterations between validations. There is also one before the first and after the last.
            prompt_template: Text to put around each prompt, with {prompt} in the prompt's place. In a conversation it
                applies to the last question.
            system_prompt: The system message for each conversation that has none. With it, a plain prompt is read as
                a conversation too.
            chat: Read a plain prompt as the user's turn in the model's chat template, unless it already holds the
                template's tokens. Default: true if there is a template. Conversations always use it.
            chat_template: Gives or replaces the chat template: Jinja text, a file, or a model that has one.
            chat_template_kwargs: Further arguments of the template, such as enable_thinking or tools. A row's own
                column of this name wins.
            processor_kwargs: Options of a vision-language model's image processor, such as do_image_splitting.
            keep_special_tokens: Leave special tokens, such as tags, in the text that rewards see.
            as_sentence: Give a word selector's output a capital and a full stop, and drop its double quotes.
            max_prompt_tokens: A longer prompt is cut, but keeps its template. Default: what the model's context holds.
            truncate: The side of a long prompt that is cut. Default: start.
            max_new_tokens: The longest response. Default: 512 for one that is sampled in training, and for the data's
                own, what the context holds.
            stop: Strings that end a response. The token that completes one stays in it.
            stop_after: Tokens to write before a stop string counts. Default: 0.
            rollout_batch_size: Responses that one device generates or scores at once.
            rollout_batch_tokens: Like rollout_batch_size, but counted in tokens. It bounds the KV cache. Default: what
                fits.
            sharded_generation: Under FSDP, generate without ever holding the whole model. It is slower.
            compile_decoding: Compile a causal model's decoding step, which fuses its kernels.
            router_aux_loss_coef: The weight of a mixture of experts' balancing loss. Default: its config's, if that
                sets output_router_logits.
        """
        super().__init__()
        check_options(TuningModule, given := locals() | {"stop": None if stop is None else as_list(stop)})
        self._actor_settings: dict[str, Any] = {
            name: given[name] for name in ACTOR_SETTINGS if given[name] is not None
        }
        ActorSettings(**self._actor_settings)  # refuses an impossible value before any model loads

        sources = Sources(trust_remote_code, fast_paths=FastPaths(fast_paths), keeps_models=True)
        self.loader = Loader(sources, pretrained, tokenizer, revision, lora, quantize)
        self.loader.held["attn_implementation"] = attn_implementation
        self.loader.chat_template = None if chat_template is None else str(chat_template)
        self.progress, self.defaults, self._given_lr = Progress(), Defaults(), lr
        self.optimization = Optimization(
            self._choose_lr(), optimizer, optimizer_args or {}, schedule, warmup_steps, max_grad_norm
        )
        self.lr_scale = 1.0  # a callback may lower the learning rate through this
        self.ranks, self.stopper, self._reference = Ranks(), Stopper(), Reference()
        self.micro_batch_size, self.micro_batch_tokens = micro_batch_size, micro_batch_tokens
        self.rollout_batch_size, self.rollout_batch_tokens = rollout_batch_size, rollout_batch_tokens
        self.checkpointer = Checkpointer()

        self.automatic_optimization = False
        self.val_every, self.gradient_checkpointing = val_every, gradient_checkpointing
        self.sharded_generation, self.compile_decoding = sharded_generation, compile_decoding
        self.router_aux_loss_coef = router_aux_loss_coef
        # Our entries of the checkpoint that the Trainer is about to load.
        self.resumed: dict[str, Any] | None = None
        # Which prompts the weights have trained on, and which were held out from them.
        self.data_record: dict[str, Any] | None = None
        self.seed, self.sharded, self._built, self._answered = 0, False, False, 0
        self._tuned_limit: int | None = None  # the max_new_tokens that the starting model was tuned with
        self.evaluation: Evaluation | None = None  # the latest
        self.expected_memory: dict[str, float] = {}  # bytes on a device, by phase
        self._plain_options: dict[str, Any] = {
            "pretrained": self.pretrained,
            "tokenizer": self.loader.tokenizer_name(),
            "lora": lora if isinstance(lora, bool | dict | None) else self.lora,
        }
        self.save_hyperparameters()

    # What a method calls

    def optimize(self, rows: Sequence[int], terms_of: LossTerms, lengths: Sequence[int]) -> dict[str, float]:
        """One optimizer step on `rows`, which are the same on every rank and are shared out here.

        `terms_of(some_rows)` returns scalars that add up over rows, `loss` among them, already divided by the
        count over all `rows`. So the gradient is the same however ranks and micro-batches split the rows.
        `lengths[row]` is a row's tokens. Returns the terms' totals and the gradient norms.
        """
        if balancing := getattr(getattr(self, "actor", None), "balancing", None):
            terms_of = balancing.added_to(terms_of, self.batcher.split(rows, lengths), self.ranks.sum)
        return self.learner.step(rows, terms_of, lengths)

    def record(self, metrics: Mapping[str, Any]) -> None:
        """Log each as `train/<name>`."""
        self.progress.record(metrics)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Add the time spent inside to `time/<name>`, and to the Trainer's profiler."""
        return self.progress.phase(name)

    def computing(self) -> AbstractContextManager[None]:
        """The Trainer's autocast, for work outside its steps."""
        return self.trainer.precision_plugin.forward_context()

    # What a method may override

    @abstractmethod
    def evaluate_rows(self, records: Sequence[Any], split: str) -> Evaluation:
        """Score held-out rows. Among the metrics is `score`, by which the best step is chosen."""

    @abstractmethod
    def check_rows(self, records: Sequence[Any]) -> None:
        """Raise now, as a `UserError`, what a step would raise on meeting one of these rows."""

    @abstractmethod
    def _workload(self) -> Workload:
        """One device's share of the largest iteration, for the estimate of memory."""

    def _connect(self) -> None:
        """Make the parts that need the ranks and the placed networks. A subclass adds its own."""
        self.batcher = self._plan_memory()
        self.learner = Learner(self.optimization, self.batcher, self.trainer.strategy, self.progress)
        self.passes = Passes(self.batcher, self.rollout_batch_size)
        self.frozen_reference = FrozenModel(self.reference, self.passes)

    def _frozen_models(self) -> list[torch.nn.Module]:
        return [self.reference] if isinstance(self.reference, torch.nn.Module) else []

    def _local_sampler(self) -> LocalSampler:
        stays_sharded = self.sharded and self.sharded_generation
        tokens = self.rollout_batch_tokens or (self.batcher.budgets and self.batcher.budgets.rollout)
        return LocalSampler(self.actor, self.ranks, self.rollout_batch_size, stays_sharded, tokens)

    def _asking(self, task: str | None) -> Asking:
        """How `generate` words and plays the rows of a task."""
        return Asking(self.actor)

    def batch_for_step(self, batch: Batch) -> Batch:
        """The batch to train on, given the one that is next in the data's order."""
        return batch

    def end_step(self) -> None:
        """Drop what held for one iteration, now that its update is complete."""

    def close(self) -> None:
        """Release what environments and samplers hold. It runs however a Trainer's call ends."""

    def _build(self, open_part: Opener, dtype: torch.dtype) -> None:
        """Make the networks that train, as attributes."""
        require_writer(opened := open_part("model"))
        settings = self.defaults.actor_settings(self._actor_settings, opened)
        self.actor = build_actor(replace(opened, chat=self._may_chat(settings)), dtype, settings)
        self._tuned_limit = opened.recorded("actor").get("max_new_tokens")
        self.defaults.note_chat(self.actor.settings)
        if isinstance(self.actor, CausalActor):
            self.actor.balancing = BalancingLoss.of(self.actor.model, self.router_aux_loss_coef)
        else:
            require(not self.router_aux_loss_coef, "router_aux_loss_coef works only with causal models.")

    def _may_chat(self, settings: ActorSettings) -> bool:
        """Whether any prompt may be read in the chat template."""
        rows = self.data.splits["train"] if self._trainer and self.data and self.data.splits else ()
        has_conversations = any(not isinstance(row.prompt, str) for row in rows)
        return settings.chat is not False or settings.system_prompt is not None or has_conversations

    def _choose_defaults(self) -> None:
        """Fill in the unset options that need no model. It runs again once a checkpoint's choices are known."""
        self.optimization.lr = self._choose_lr()
        self.loader.held["seed"] = self.defaults.choose("model_seed", None, run_seed())
        self.sources.unrecorded = self.defaults.choose("unrecorded", None, {})

    def _choose_lr(self) -> float:
        method = type(self).__name__
        if self.lora is None:
            return self.defaults.choose("lr", self._given_lr, self.default_lr.whole, f"{method}'s default")
        return self.defaults.choose(
            "lr", self._given_lr, self.default_lr.lora, f"{method}'s default under LoRA"
        )

    def chosen_options(self) -> dict[str, tuple[Any, str]]:
        """The options that were left unset and that the run has filled in, each with its value and the reason."""
        return self.defaults.explained()

    def _source_of(self, part: str) -> str:
        return self.pretrained

    def _stored_models(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """For each part that can be exported: its network's attribute, and the settings that go with it."""
        return {"model": ("actor", {"actor": asdict(self.actor.settings)})}

    def _prepare(self) -> None:
        """Load the networks and the frozen models. Override it to check first what needs no model."""
        if self._reference.name is not None:
            self.sources.resolve(self._reference.name)  # a wrong name is refused before any model loads
        self.build()
        if hasattr(self, "actor"):
            self._reference.load(self.loader, self.actor, self.dtypes)

    def _before_training(self) -> None:
        """Runs once in a run's life, before the first validation."""

    def _after_training(self) -> None:
        """Runs before the callbacks get the final report."""

    def _identity(self) -> dict[str, Any]:
        """What must not change when a run resumes. Checkpoints store the keys, so never reword one."""
        reference = self._reference.name
        return {
            "seed_everything": self.seed,
            **self.loader.identity(each.model for each in self.children() if hasattr(each, "model")),
            "model.optimizer": self.optimization.optimizer_name.lower(),
            "the reference (model.reference)": reference and self.sources.resolve(reference).fingerprint,
            **self.data.identity(),
        }

    def _state(self) -> dict[str, Any]:
        """State beyond the weights and the optimizer."""
        return self.progress.state_dict() | {"lr_scale": self.lr_scale, "began": clock.now.isoformat()}

    def _load_state(self, state: dict[str, Any], changed: set[str]) -> None:
        """`changed` names the options that differ from the checkpoint's, and so win over it."""
        self.lr_scale = state["lr_scale"]
        self.progress.load_state_dict(state)

    # What users and callbacks call. Under a Trainer, every rank must.

    @property
    def lr(self) -> float:
        return self.optimization.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self.optimization.lr = self._given_lr = lr

    @property
    def data(self) -> Any:
        return self.trainer.datamodule

    @property
    def validates(self) -> bool:
        return bool(self.data.splits["val"]) and self.trainer.limit_val_batches != 0

    @property
    def dtypes(self) -> Dtypes:
        """fp32 whatever a model's config names, unless the Trainer asks for less."""
        return Dtypes.of(self.trainer.precision if self._trainer else "32-true", self.lora is not None)

    def build(self, open_part: Opener | None = None) -> None:
        """Load the networks, once. A Trainer does this by itself."""
        if self._built:
            return
        if self.sharded_generation:
            unmap_freed_memory()
        elif self.sources.fast_paths.enabled:
            keep_freed_memory()
        self._choose_defaults()
        self._build(open_part or self._open, self.dtypes.loaded)
        self._built = True
        self.eval()
        if self.gradient_checkpointing:
            checkpoint_blocks(blocks(self))

    def _open(self, part: str, checkpoint: dict[str, Any] | None = None) -> Pretrained:
        return self.loader.for_training(self._source_of(part), part, checkpoint)

    def generate(
        self,
        prompts: Sequence[Prompt] | str,
        *,
        greedy: bool = False,
        seed: int = 0,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        task: str | None = None,
    ) -> list[str]:
        """One response a prompt, from the weights as they are now. Under FSDP every rank must call it.

        `task` names the task of a mixture whose wording and tools the prompts get.
        """
        texts = [prompts] if isinstance(prompts, str) else prompts
        examples = [Example(with_pictures(prompt), task=task and task_name(task)) for prompt in texts]
        return self._respond(examples, Sampling(temperature, top_k, top_p), greedy=greedy, seed=seed)

    def _respond(self, examples: Sequence[Example], sampling: Sampling, **options: Any) -> list[str]:
        self.build()
        require(hasattr(self, "actor"), f"A {type(self).__name__} writes no responses.")
        # Until it has trained here, the model answers as it was tuned to.
        options |= {"limit": None if self.progress.step else self._tuned_limit}
        with unsharded(self.actor):
            return [first.text for first, *_ in respond(self._asking, examples, sampling, **options)]

    def save_pretrained(self, folder: str | Path, *, merge: bool = False) -> None:
        """Write the weights as they are now, as `export` would. `merge` folds a LoRA adapter into its base."""
        self.build()
        self._export(self.state_dict(keep_vars=True), local_path(folder, "The folder"), merge)

    def _export(self, weights: Mapping[str, Any], path: Path, merge: bool = False) -> None:
        model = self.checkpointer.copy_of_model(self._networks(), weights, self.sources, self.ranks.rank == 0)
        self.ranks.on_first(
            lambda: export_into(self.loader.with_base(model, self.pretrained), path, merge=merge)
        )

    def evaluate(self, split: str = "val", limit: int | None = None) -> Evaluation:
        """Score the first `limit` held-out rows. The same weights give the same result at any step."""
        seed_globals(self.seed, split, self.ranks.rank)
        with torch.no_grad(), self.computing(), explaining_memory("validate"):
            try:
                return self.evaluate_rows(self.data.splits[split][:limit], split)
            except BaseException:
                if self.trainer.state.fn != "fit":  # the fit loop does this for itself
                    self.close()
                raise

    def ensure_validation(self) -> None:
        """Put this step's validation in `report`, unless it has had one."""
        self.trainer.fit_loop.validate()

    def scoring(self) -> dict[str, Any]:
        """The options that `val/score` depends on. Scores under different ones cannot be compared."""
        rows = {"rows": self.data.validation_fingerprint} if self._trainer and self.data else {}
        options = {
            name: each for name, each in scoring_options(self.hparams).items() if name not in ACTOR_SETTINGS
        }
        # As the run has them, whether the user has set them or not.
        settings = {"settings": asdict(self.actor.settings)} if hasattr(self, "actor") else {}
        if settings and not settings["settings"]["processor_kwargs"]:
            # Without the key, the settings equal those of a run on text in any format.
            del settings["settings"]["processor_kwargs"]
        return options | settings | rows

    def snapshot(self) -> dict[str, Any]:
        """A copy on the CPU of all that training changes. A callback may keep it in its `state_dict`."""
        return self.learner.snapshot(self.named_parameters())

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Go back to a snapshot, in place. The step, the data position and the schedule carry on."""
        was_mid_update, self.progress.mid_update = self.progress.mid_update, True
        self.learner.restore(dict(self.named_parameters()), snapshot)
        self.progress.mid_update = was_mid_update

    # Lightning's hooks

    @property
    def trainer(self) -> Any:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        """The earliest hook, so that our checks come before Lightning's, which would not name our options."""
        if trainer is not None:
            preflight.check_trainer(trainer)
            loop.install_loop(trainer)
        self._trainer = trainer

    def expect(self, checkpoint: dict[str, Any] | None) -> None:
        """The checkpoint that the Trainer will load, before any data is read or any model is built for it."""
        self.resumed = checkpoint and checkpoint[KEY]
        began = self.resumed and self.resumed["state"].get("began")
        clock.now = datetime.fromisoformat(began) if began else datetime.now()
        if checkpoint is not None:
            self.loader.inherit(checkpoint)
            self.sources.pins = self.sources.pins or checkpoint[KEY]["sources"]
            self.defaults.keep(checkpoint[KEY]["defaults"], is_built=self._built)
        self._choose_defaults()

    def prepare_data(self) -> None:
        """The ranks have been launched by now, and no logger has started."""
        scrub_command_line()

    def setup(self, stage: str) -> None:
        trainer, progress = self.trainer, self.progress
        self.ranks, self.seed = ranks_of(trainer), run_seed()
        self.loader.device = progress.device = self.ranks.device
        self.stopper.connect(self.ranks)
        preflight.check_sharding(
            trainer, self.sharded, self.optimization.optimizer_name, self.loader.quantize
        )
        install_plugins(trainer.strategy)
        self.loader.held["mapped"] = isinstance(trainer.strategy, FSDP2Strategy)
        if self.ranks.device.type == "cuda" and self.sources.fast_paths.enabled:
            avoid_cudnn_attention()
        if stage == "predict":
            self.ranks.gather(self.build)
            return
        require(
            any(kind.__name__ == self.data_module for kind in type(self.data).__mro__),
            f"{type(self).__name__} takes its batches from a {self.data_module}: pass one as `datamodule`.",
        )
        progress.steps_per_epoch, progress.profiler = len(self.data.train_dataloader()), trainer.profiler
        progress.max_steps = trainer.max_steps
        progress.max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
        if stage == "fit":
            self.data_record = self.data.record
            preflight.check_fit(trainer, self.validates, self.optimization.schedule, progress.total_steps)
            self._move_to(self.global_step)
        if self.ranks.size > 1:
            self._agree_over_ranks()
        self.ranks.gather(self._prepare)
        if self.data.check_rows(self.check_rows, self.ranks) and stage == "fit":  # some were left out
            progress.steps_per_epoch = len(self.data.train_dataloader())
            self._move_to(self.global_step)
        if self.ranks.size > 1:
            require_same_on_all_ranks(self.ranks.gather(self._identity))
        if stage == "fit":
            found = self.ranks.gather(lambda: notices_of(self))
            for notice in dict.fromkeys(chain(*found)) if self.ranks.rank == 0 else ():
                log.warning(notice)

    def _agree_over_ranks(self) -> None:
        clock.now = self.ranks.on_first(lambda: clock.now)
        # A local model is known by a digest of all its weights, which a node reads once.
        self.sources.resolved |= self.ranks.on_node(
            lambda: {name: self.sources.resolve(name) for name in self.sources.named}
        )

    def _move_to(self, step: int) -> None:
        loop.set_position(self.trainer, step, self.steps_per_epoch)
        self.progress.step = step
        if step == 0:
            self.progress.validated_step = self.progress.notified_callbacks = None

    def configure_model(self) -> None:
        if not self._trainer:
            return
        self.sharded = isinstance(self.trainer.strategy, FSDP2Strategy)
        self._place()
        if self.trainer.state.fn != "predict":
            self._connect()
        if self.trainer.state.fn == "fit":
            network, is_default = next(self.children()), self._given_lr is None and self.resumed is None
            self.ranks.on_first(lambda: check_precision(self.trainer.precision, network, self.lr, is_default))
        if self.compile_decoding:
            require(
                not self.sharded,
                "compile_decoding cannot work with strategy fsdp, whose weights are sharded. Use ddp.",
            )
            self.actor.compile_decoding(self.ranks.device)

    def _plan_memory(self) -> MicroBatcher:
        """Return a batcher with the token budgets that fit the device. A run also says what memory it will take."""
        trainer, work, trains = self.trainer, self._workload(), self.trainer.state.fn == "fit"
        footprint = Footprint(
            trained=[each for each in self.children() if hasattr(each, "model")],
            frozen=self._frozen_models(),
            compute_bytes=4 if trainer.precision == "32-true" else 2,
            optimizer_states=0 if self.optimization.optimizer_name.lower() in ("sgd", "adafactor") else 2,
            gradient_checkpointing=bool(self.gradient_checkpointing),
            stays_sharded=self.sharded and self.sharded_generation,
        )
        may_recompute = trains and self.gradient_checkpointing is None
        footprint, budgets, capacity = plan_memory(
            trainer, footprint, work.row_tokens, may_recompute=may_recompute
        )
        if may_recompute and footprint.gradient_checkpointing:
            self.gradient_checkpointing = True
            checkpoint_blocks(blocks(self))
        batcher = MicroBatcher(self.micro_batch_size, self.micro_batch_tokens, self.ranks, budgets)
        self.expected_memory = footprint.peaks(
            work,
            rows_within(work, batcher.size, batcher.update_tokens),
            rows_within(work, self.rollout_batch_size, self.rollout_batch_tokens or budgets.rollout),
        )
        if trains and trainer.is_global_zero:
            report_memory(footprint.resting, self.expected_memory, capacity)
        return batcher

    def _place(self) -> None:
        """Give each network its precision, and shard it under FSDP."""
        for network in self.children():
            if self.sharded:
                self.trainer.strategy.shard(network, self.dtypes)
            else:
                self.dtypes.hold(network)
        self._reference.place(self.dtypes, self.ranks.device, self.trainer.strategy if self.sharded else None)

    def teardown(self, stage: str) -> None:
        self.close()
        if not self.sharded:  # Lightning has moved the networks to the CPU, where `generate` would crawl
            self.to(self.ranks.device)

    def configure_optimizers(self) -> Optimizer:
        return self.learner.build_optimizer(self.named_children(), may_fuse=self.sources.fast_paths.enabled)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluation_step("val")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluation_step("test")

    def _evaluation_step(self, split: str) -> None:
        self.evaluation = self.evaluate(split)
        metrics = {f"{split}/{name}": float(value) for name, value in self.evaluation.metrics.items()}
        self.log_dict(metrics, reduce_fx="max", sync_dist=self.ranks.size > 1)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> list[Any]:
        """A response to each of the data's rows, or to each of a list of prompts, sampled as in validation."""
        rows = batch.records if isinstance(batch, Batch) else map(Example, map(with_pictures, as_list(batch)))
        prompts = [each if isinstance(each, Example) else Example(each.prompt) for each in rows]
        first = self._answered if batch_idx else 0
        self._answered = first + len(prompts)
        sampling = Sampling(self.hparams.get("temperature", 1.0))
        greedy = self.hparams.get("val_greedy", False)
        options = {"places": range(first, self._answered), "batch_size": self.rollout_batch_size}
        return self._respond(prompts, sampling, greedy=greedy, seed=self.seed, **options)

    def log(self, *args: Any, batch_size: int | None = None, **kwargs: Any) -> None:
        super().log(*args, batch_size=batch_size or 1, **kwargs)  # type: ignore[misc]  # Lightning cannot size a Batch

    def train(self, mode: bool = True) -> "TuningModule":
        """Dropout stays off throughout: with it, two passes over one response would disagree."""
        return super().train(False)

    # Checkpoints

    def save_hyperparameters(
        self, *args: Any, ignore: Any = None, frame: Any = None, logger: bool = True
    ) -> None:
        """Store the options as plain values, also when a subclass calls this again."""
        ignore = [*as_list(ignore), *NEVER_STORED_AS_GIVEN, *self.without_options]
        super().save_hyperparameters(*args, ignore=ignore, frame=frame or sys._getframe(1), logger=logger)
        self._store_options(
            **{name: str(value) for name, value in self.hparams.items() if isinstance(value, Path)}
        )

    def _store_options(self, **options: Any) -> None:
        self._plain_options |= {
            name: each for name, each in options.items() if name not in self.without_options
        }
        self.hparams.update(self._plain_options)

    @property
    def hparams_initial(self) -> Any:
        """What the loggers get."""
        return {name: value for name, value in shareable_hparams(self).items() if name != "rewards"}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Under LoRA, only what trains."""
        state = super().state_dict(*args, **kwargs)
        if self.lora is not None:
            prefix = kwargs.get("prefix", "")
            kept = {
                prefix + name
                for name, weight in self.named_parameters(remove_duplicate=False)
                if weight.requires_grad
            }
            for name in [name for name in state if name.startswith(prefix) and name not in kept]:
                del state[name]
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        self.build()  # after ddp_spawn, this process receives weights without ever having run `setup`
        if self.lora is not None and strict:
            require_same_weights(state_dict, self.state_dict())
        return super().load_state_dict(state_dict, strict and self.lora is None, assign)

    def _networks(self) -> dict[str, tuple[str, Any, dict[str, Any]]]:
        return {
            part: (name, getattr(self, name), settings)
            for part, (name, settings) in self._stored_models().items()
        }

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(checkpoint_path, str | Path) and is_checkpoint(checkpoint_path)):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        checkpoint = with_moved_models(read_checkpoint(checkpoint_path), checkpoint_path)
        kwargs = with_secrets(checkpoint["hyper_parameters"], kwargs, checkpoint_path)
        if len(args) > 1 or "hparams_file" in kwargs:
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        device = args[0] if args else kwargs.pop("map_location", None)
        kwargs.pop("weights_only", None)  # always so
        return loop.module_from(cls, checkpoint, kwargs.pop("strict", None), kwargs).to(device or "cpu")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        store_shareable_hparams(checkpoint, self)
        networks = self._networks()
        run: dict[str, Any] = {
            "sources": self.sources.record(),
            "identity": self._identity(),
            "state": self._state(),
        }
        run |= {"defaults": self.defaults.chosen, "data": self.data_record}
        self.checkpointer.write(checkpoint, type(self), networks, run)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        ours = self.checkpointer.read(checkpoint, type(self))
        migrate(checkpoint)  # Lightning itself has read one that lies at a URL
        # For load_from_checkpoint, which announces no checkpoint.
        self.sources.pins, self.defaults.kept = self.sources.pins or ours["sources"], ours["defaults"]
        self.build(lambda part: self._open(part, checkpoint))
        resumes = self._trainer is not None and self.trainer.state.fn == "fit"
        if not resumes:
            self.data_record = ours.get("data")
        else:
            require_same_weights(checkpoint["state_dict"], self.state_dict())
            data_changed = self.data.accepts_change_from(ours["identity"])
            require_same_run(ours["identity"] | data_changed, self._identity())
        mesh = self.trainer.strategy.mesh if self.sharded else None
        self.ranks.gather(lambda: self.checkpointer.place(checkpoint, self.state_dict(), mesh, resumes))
        if resumes:
            checkpoint.pop("loops", None)
            self._move_to(checkpoint["global_step"])
        elif self._trainer is not None and self.trainer.evaluating:
            self.data.require_unseen(ours["identity"], "test" if self.trainer.testing else "val")
        changed = changed_options(checkpoint["hyper_parameters"], self.hparams)
        if resumes and (data_changed or targets_changed(self) or "chat_template" in changed):
            changed.add("data")
        self._load_state(ours["state"], changed)
