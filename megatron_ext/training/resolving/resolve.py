"""From the flags, a preset, the data and a checkpoint to the settings of one run."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from megatron_ext.checkpoint.lora import AdaptedBase
from megatron_ext.checkpoint.manifest import Lineage, Manifest, TrainingRecord
from megatron_ext.config.describe import (
    asked_shape,
    describe_layout,
    describe_run,
    new_shape,
    parallel_layout,
)
from megatron_ext.config.flags import Flags
from megatron_ext.config.layout import Layout
from megatron_ext.config.lora import Lora
from megatron_ext.config.presets import PRESETS, nearest_preset
from megatron_ext.config.run import Run
from megatron_ext.config.shape import SHAPE_OPTIONS, Shape
from megatron_ext.data.corpus import corpus_names
from megatron_ext.models.architecture import model_class
from megatron_ext.objectives.base import Objective
from megatron_ext.optimizers.base import missing_state
from megatron_ext.training.flags.checks import schedule_mistakes
from megatron_ext.training.processes.device import NO_GPU, DeviceFacts
from megatron_ext.training.resolving.batch_schedule import BatchSchedule
from megatron_ext.training.resolving.changes import refuse_other_settings, stored_form
from megatron_ext.training.resolving.course import inherited, plan_course
from megatron_ext.training.resolving.drafting import draft_mistakes, with_asked_drafter
from megatron_ext.training.resolving.fine_tuning import (
    adapted_base,
    fine_tuning_defaults,
    lora_defaults,
    lora_mistakes,
)
from megatron_ext.training.resolving.folder import RunFolder
from megatron_ext.training.resolving.lengthening import lengthened
from megatron_ext.training.resolving.micro_batch import check_fp8, fit_to_device
from megatron_ext.training.resolving.mixing import find_mixture, stored_path, validation_sets
from megatron_ext.training.resolving.objective import build_objective, fit_source, with_added_tokens
from megatron_ext.training.resolving.precision import (
    FP32_SUMS,
    fixed_fp32_sums,
    initial_loss_scale,
    refuse_long_sums,
)
from megatron_ext.training.resolving.recipe import late_recipe, usual_recipe
from megatron_ext.training.resolving.settings import DeviceChoices, Saving, Schedule, Settings
from megatron_ext.training.resolving.source import Source, find_source
from megatron_ext.training.resolving.start import StartingPoint, refuse_differences
from megatron_ext.training.tuning.fast_paths import offered_paths
from megatron_ext.util.errors import UsageError

FRESH_OPTIMIZER = "add --no-load-optim to go on with a fresh optimizer"


def resolve_source(
    flags: Flags, folder: RunFolder, start: StartingPoint | None, ranks: int
) -> Source:
    """Find the data, and fit it to the objective, on one rank."""
    source = find_source(flags, folder.path, start)
    multiple = parallel_layout(flags, ranks).batch_multiple
    source = replace(source, fine_tuning=fine_tuning_defaults(flags, start, source, multiple))
    flags, shape, layout = _fill(flags, with_added_tokens(start, source), source, ranks)
    try:
        return fit_source(source, flags, start, multiple)
    except UsageError as error:  # with the others, so that one attempt shows them all
        mistakes = dict.fromkeys([*_mistakes(flags, shape, layout, start), str(error)])
        raise UsageError("\n".join(mistakes)) from None


def resolve(
    flags: Flags,
    folder: RunFolder,
    start: StartingPoint | None,
    source: Source,
    ranks: int,
    gpu: DeviceFacts,
) -> Settings:
    """Fill in what the user left open, and refuse what cannot work or would break a resume."""
    start = with_added_tokens(start, source)
    stored = start.training if start else None
    flags, shape, layout = _fill(flags, start, source, ranks, gpu)
    if mistakes := _mistakes(flags, shape, layout, start):
        raise UsageError("\n".join(mistakes))
    base = adapted_base(flags, shape, start)
    flags, run, choices = _on_the_device(flags, shape, layout, start, gpu, base and base.lora)
    saving = _saving(flags, shape, folder, start, source, base)
    mixture = find_mixture(flags, source, start, saving.manifest.objective)
    if start and stored:
        _refuse_another_run(start, saving, flags.reweight)
    schedule = _schedule(flags, start, saving.manifest.objective)
    if start and stored and schedule.trains:
        if start.step >= schedule.last_step:
            refuse_other_settings(start.folder, stored, flags)
        elif not (stored.optimizer or flags.no_load_optim):
            raise UsageError(f"{start.folder} was saved with --no-save-optim: {FRESH_OPTIMIZER}")
    return Settings(run, flags, folder, start, source, schedule, saving, choices, mixture)


def _on_the_device(
    flags: Flags,
    shape: Shape,
    layout: Layout,
    start: StartingPoint | None,
    gpu: DeviceFacts,
    lora: Lora | None = None,
) -> tuple[Flags, Run, DeviceChoices]:
    """Describe the run, fit it to the device, and write what was chosen into the flags."""
    fp32_sums = fixed_fp32_sums(flags, start)  # None where the micro-batches decide
    # The micro-batch must divide every size of a batch size schedule.
    finest = replace(layout, global_batch_size=_batches(flags).finest_step(layout.batch_multiple))
    asked = describe_run(flags, shape, flags.seq_length, finest, offered_paths(gpu.device))
    asked = replace(asked, fp32_gradients=asked.fp32_gradients or bool(fp32_sums))
    asked = replace(asked, lora=lora or asked.lora)  # only the base tells whether embeddings learn
    summed_rows = layout.global_batch_size if fp32_sums is None else 0
    run, choices = fit_to_device(asked, flags, gpu, start.training if start else None, summed_rows)
    layout = replace(layout, micro_batch_size=run.layout.micro_batch_size)
    has_fp32_sums = bool(fp32_sums) or run.fp32_gradients != asked.fp32_gradients
    flags = flags.filled(
        {}, {"micro_batch_size": layout.micro_batch_size, FP32_SUMS: has_fp32_sums}
    )
    refuse_long_sums(flags, layout)
    check_fp8(flags, run, gpu)
    return flags, replace(run, layout=layout), choices


def mistakes_of_a_new_run(flags: Flags, ranks: int) -> list[str]:
    """List what `resolve` would refuse whatever the data is."""
    try:
        return _mistakes(*_fill(flags, None, None, ranks), start=None)
    except UsageError as error:
        return [str(error)]


def _fill(
    flags: Flags,
    start: StartingPoint | None,
    source: Source | None,
    ranks: int,
    gpu: DeviceFacts = NO_GPU,
) -> tuple[Flags, Shape, Layout]:
    """Fill in what the stored run and the data decide, and then what follows from the preset."""
    stored = start.training if start else None
    known = inherited(flags, stored) | lora_defaults(flags, start, gpu)
    known |= source.flags | source.fine_tuning if source else {}
    flags = flags.filled(known, {})
    vocab_size = source.vocab_size if source else flags.vocab_size or 1
    name = flags.preset or (stored.preset if stored else None)
    name = name or (nearest_preset(start.manifest.shape) if start else "tiny")
    shape, length = _shape(flags, name, start, vocab_size)
    stored_rows = stored.global_batch_size if stored else 0
    layout = describe_layout(flags, ranks, PRESETS[name], shape, stored_rows)
    batches = BatchSchedule.from_flags(flags, length, layout.global_batch_size)
    layout = replace(layout, global_batch_size=batches.full_size)
    decided = shape.fields_in_use() | {"preset": name, "seq_length": length}
    decided["group_query_attention"] = shape.num_query_groups != shape.num_attention_heads
    decided |= {"sharding": layout.sharding, "global_batch_size": layout.global_batch_size}
    step_tokens = layout.global_batch_size * length
    recipe = usual_recipe(flags, PRESETS[name], step_tokens) | (
        {} if start else late_recipe(flags, shape)
    )
    recipe["initial_loss_scale"] = initial_loss_scale(flags, step_tokens, start)
    still_open = {name: value for name, value in recipe.items() if name not in known}
    return flags.filled(still_open, decided), shape, layout


def _batches(flags: Flags) -> BatchSchedule:
    return BatchSchedule.from_flags(flags, flags.seq_length, flags.global_batch_size)


def _common_divisor(flags: Flags, start: StartingPoint | None) -> int:
    stored = start.training if start else None
    return _batches(flags).common_divisor(stored.consumed_samples if stored else 0)


def _mistakes(flags: Flags, shape: Shape, layout: Layout, start: StartingPoint | None) -> list[str]:
    mistakes = layout.problems(shape, flags.seq_length, flags.draft_anchors)
    mistakes += [*schedule_mistakes(flags), *draft_mistakes(flags, shape, start)]
    mistakes += lora_mistakes(flags, start)
    for name in ("rampup_batch_size", "step_batch_size_schedule"):
        if flags.values[name] and _common_divisor(flags, start) % layout.batch_multiple:
            rule = f"multiples of {layout.batch_multiple}, to split over micro-batches and ranks"
            mistakes.append(f"the sizes of --{name.replace('_', '-')} must be {rule}")
    if start is None and shape.apply_residual_connection_post_layernorm:
        mistakes.append(
            "--apply-residual-connection-post-layernorm is not supported: no layer reads it"
        )
    try:
        objective = build_objective(flags)
        model_class(shape).check_objective(objective)
        if flags.prefix_from and objective.causal() is None:
            mistakes.append(f"--prefix-from does not apply to --objective {objective.name}")
    except UsageError as error:
        mistakes.append(str(error))
    return mistakes


def _shape(
    flags: Flags, preset_name: str, start: StartingPoint | None, vocab_size: int
) -> tuple[Shape, int]:
    """Return the model's shape, and the length of a sample."""
    preset = PRESETS[preset_name]
    if start is None:
        return new_shape(flags, preset, vocab_size=vocab_size)
    asked = asked_shape(flags) | {"vocab_size": vocab_size}
    shape, stored = start.manifest.shape, start.training
    if stored and stored.preset != preset_name:
        sizes = ("num_layers", "hidden_size", "num_attention_heads")
        asked = {name: getattr(preset, name) for name in sizes} | asked
    if stored:
        asked |= flags.chosen("seq_length")
    else:
        shape = with_asked_drafter(lengthened(start, asked, flags.seq_length), asked)
    usual = stored.data_order["seq_length"] if stored else shape.max_position_embeddings
    there = {name: getattr(shape, name) for name in (*SHAPE_OPTIONS, *shape.own_names())}
    refuse_differences(start, there | {"seq_length": usual}, asked)
    return shape, flags.seq_length or usual


def _schedule(flags: Flags, start: StartingPoint | None, objective: Objective) -> Schedule:
    first_step, stored = (start.step, start.training) if start else (0, None)
    course = plan_course(flags, first_step, stored)
    if course.prefix_from or flags.draft_adapter_rank:
        course = replace(course, objective={"name": objective.name} | objective.record())
    usual_policy = "continue" if "check_for_nan_in_loss_and_grad" in flags.given else "stop"
    return Schedule(
        first_step,
        course,
        _batches(flags),
        flags.seq_length,
        flags.seed,
        flags.log_interval,
        trains=not flags.skip_train,
        on_divergence=flags.chosen("on_divergence").get("on_divergence", usual_policy),
        min_loss_scale=flags.min_loss_scale if flags.fp16 else None,
        timeout_after_first_step=flags.distributed_timeout_seconds_after_init,
    )


def _saving(
    flags: Flags,
    shape: Shape,
    folder: RunFolder,
    start: StartingPoint | None,
    source: Source,
    base: AdaptedBase | None,
) -> Saving:
    stored = start.training if start else None
    objective = build_objective(flags, source, start)
    has_state = bool(stored and stored.optimizer)
    loads = has_state and not (_resets_optimizer(flags, folder, start) or flags.skip_train)
    if start and stored and loads and (missing := missing_state(flags, stored)):
        raise UsageError(
            f"{start.folder} has no state for {missing}: repeat its own flags for --optimizer "
            f"{stored.optimizer}, or {FRESH_OPTIMIZER}"
        )
    order = {name: getattr(flags, name) for name in ("seed", "seq_length", "split")}
    names = corpus_names([prefix for prefix, _ in source.training]) or [source.name]
    training = TrainingRecord(
        preset=flags.preset,
        data_order=order | {"corpus": source.fingerprint},
        corpus=_corpus_path(source, folder),
        global_batch_size=flags.global_batch_size,
        consumed_samples=stored.consumed_samples if stored else 0,
        scheduled_samples=stored.scheduled_samples if stored else 0,
        optimizer=None if flags.no_save_optim else flags.optimizer,
        updates=stored.updates if stored and loads else 0,
        loss_scaler=stored.loss_scaler if stored and loads else {},
        settings=stored_form(flags),
        validation=validation_sets(source, folder),
        health=stored.health if stored else {},
        corpus_names=list(dict.fromkeys([*(stored.corpus_names if stored else ()), *names])),
        fp8_maxima=stored.fp8_maxima if stored else [],
        fine_tuning=stored.fine_tuning if stored else source.fine_tuning,
        lineage=start.lineage if start else Lineage(),
    )
    manifest = Manifest(shape, objective, source.eod_id, start.step if start else 0, training)
    # --save-retain-interval alone keeps the latest checkpoint and the milestones.
    keep = flags.keep_checkpoints or (1 if flags.save_retain_interval else None)
    imported = start.imported if start else None
    return Saving(manifest, loads, keep, bool(flags.async_save), imported, base)


def _resets_optimizer(flags: Flags, folder: RunFolder, start: StartingPoint | None) -> bool:
    """Tell whether `--no-load-optim` acts. It has done so already if it wrote the checkpoint."""
    if not (flags.no_load_optim and start and start.training):
        return False
    is_own = start.folder.parent.resolve() == folder.checkpoints.resolve()
    has_acted = is_own and "no_load_optim" in start.training.settings
    return not has_acted or bool(missing_state(flags, start.training))


def _corpus_path(source: Source, folder: RunFolder) -> str | None:
    """Return the corpus's path for `sagpt eval`, if there is only one."""
    words = source.flags.get("data_path", ())
    return stored_path(Path(words[0]).parent, folder) if len(words) == 1 else None


def _refuse_another_run(start: StartingPoint, saving: Saving, reweights: bool) -> None:
    """Refuse a resume that would draw other samples than the stored run would have."""
    there, here = (
        each.training.data_order for each in (start.manifest, saving.manifest) if each.training
    )
    names = [name for name in here if name in there and not (reweights and name == "corpus")]
    refuse_differences(start, there, {name: here[name] for name in names})
