"""Running a job in its folder: the trainer, the held-out scores before and after, the model card and the report."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import Trainer

from fastmm import FastModel
from fastmm.cli.flags import LORA, among
from fastmm.cli.runs import machines, resuming
from fastmm.cli.runs.job import Job
from fastmm.cli.runs.record import RUN_RECORD, RecordCallback, RunRecord, digests_of, record_of
from fastmm.cli.runs.scores import HeldOutLoss, HeldOutRewards
from fastmm.models.loading.hardware import use_one_gpu
from fastmm.models.loading.source import Location
from fastmm.patches.offline.setup import read_rows_with_fastmm
from fastmm.prompts.settings import record_inputs, recorded_inputs, stored_inputs
from fastmm.report import held_out
from fastmm.report.card import write_card
from fastmm.report.page import write_report
from fastmm.report.summary import RunSummary
from fastmm.rewards.calling import name_of
from fastmm.utils import processes
from fastmm.utils.hf_compat import Processor
from fastmm.utils.logging import logger

# The teacher is loaded as the student is in these. Its prompts are the student's.
_OF_THE_TEACHER = ("dtype", "load_in_4bit", "load_in_8bit", "load_in_16bit", "attn_implementation", "device_map")
_PAGES_SECONDS = 45.0  # that the other processes wait for the first to write its pages


def start_or_resume(job: Job) -> None:
    """Train in the job's folder, from its latest checkpoint if it has one."""
    folder = Path(job.config.args.output_dir)
    writers = machines.choose_writers(job.config.args)
    job = replace(job, config=job.config.with_flags(writers))
    with ExitStack() as stack:
        with processes.together():
            if job.config.args.should_save:
                stack.enter_context(resuming.locked(folder))
            checkpoint = resuming.checkpoint_to_resume(job.config)
        is_named = isinstance(resuming.named_checkpoint(job.config.args.resume_from_checkpoint), Path)
        checkpoint = machines.common_checkpoint(checkpoint, is_named)
        if checkpoint is not None and stored_inputs(Location(str(checkpoint), {})).raw_prompts:
            job = job.with_rows(raw_prompts=True)  # as the run has read them so far
        record = record_of(job.config, len(job.rows), _digests(job))
        if checkpoint is not None:
            names = [Path(reward).name if isinstance(reward, str) else name_of(reward) for reward in job.rewards]
            config, record = resuming.reconcile(job.config, record, checkpoint, names)
            job = replace(job, config=config)
        machines.require_same_job(record)
        _train(job, record, checkpoint)


def _digests(job: Job) -> dict[str, str]:
    """The digests of the job's files, which one process on each machine reads for the others there."""
    with processes.together():
        own = digests_of(job.config, job.rows, job.held_out) if job.config.args.local_process_index == 0 else None
    return [found for found in processes.gather(own)[: processes.index() + 1] if found is not None][-1]


def _train(job: Job, record: RunRecord, checkpoint: Path | None) -> None:
    config, folder = job.config, Path(job.config.args.output_dir)
    source = str(checkpoint) if record.began_in_script else config.model
    model, processor = FastModel.from_pretrained(source, **config.loading)
    if among(LORA, config.flags) or not (isinstance(model, PeftModel) or config.loading.get("full_finetuning")):
        model = FastModel.get_peft_model(model, **config.lora)  # which says so if LoRA's flags have no use
    trainer = _trainer(job, model, processor)
    if config.args.fsdp and not trainer.is_fsdp_enabled:
        logger.warning("accelerate shards only over several GPUs, so --fsdp has no effect here.")
    trainer.add_callback(RecordCallback(record, processor))
    scores: HeldOutLoss | HeldOutRewards | None = None
    if job.held_out is not None:
        scores = HeldOutRewards(job, trainer, processor, source) if job.rewards else HeldOutLoss(trainer, checkpoint)
        scores.before()
    if processes.is_first():
        _summary(job, record).write(folder)
        if checkpoint is None or not resuming.steps_if_finished(config, checkpoint):
            held_out.discard(folder, "after")
    try:
        trainer.train(checkpoint)
    except KeyboardInterrupt:
        logger.info("The same command goes on from the latest checkpoint.")
        raise

    trainer.save_model()
    # A record of format 2 is kept, because that release's checkpoints have none of their own.
    if config.args.should_save and (not (folder / RUN_RECORD).exists() or RunRecord.read(folder) is not None):
        record.write(folder)
    try:
        if scores is not None:
            scores.after()
    finally:  # a reward that fails now must not cost the run its state or its pages
        trainer.save_state()
        if processes.is_first():
            write_card(folder)
            print(f"The model is in {folder}, and its report is {write_report(folder)}")
        processes.wait_for_first(_PAGES_SECONDS)  # one that exits with an error would end the first too soon
    processes.gather(None)  # all end together


def _trainer(job: Job, model: Any, processor: Processor) -> Trainer:
    config, method = job.config, job.config.method
    use_one_gpu(config.args)  # the command has chosen its processes, and needs no advice about them
    others: dict[str, Any] = {}
    if method.uses_rewards:
        others["reward_funcs"] = job.rewards
    elif not method.samples:
        read_rows_with_fastmm(config.args)
        options = among(["chat_template_kwargs"], config.flags)  # their configs lack it, and they inherit the model's
        record_inputs(processor, recorded_inputs(processor).overridden(**options))
    elif config.teacher is not None:
        loading = among([*_OF_THE_TEACHER, "trust_remote_code"], config.loading)
        revision = config.flags.get("teacher_model_revision")
        others["teacher_model"] = FastModel.from_pretrained(config.teacher, revision=revision, **loading)[0]
    rows = {"train_dataset": job.rows, "eval_dataset": job.held_out}
    return method.trainer_class(model=model, args=config.args, processing_class=processor, **rows, **others)


def _summary(job: Job, record: RunRecord) -> RunSummary:
    config = job.config
    scoring = among(["eval_data", "eval_split", "max_completion_length"], config.flags)  # a record may lack these
    return RunSummary(
        method=config.method.name,
        model=config.model,
        data=config.flags["data"],
        rows=len(job.rows),
        held_out_rows=0 if job.held_out is None else len(job.held_out),
        rewards=record.settings["reward"],
        settings=record.settings | scoring,
        given=list(dict.fromkeys([*record.given, *scoring])),
    )
