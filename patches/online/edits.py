"""The table of fastmm's changes to TRL's sampling trainers: one table for all of them, and for all releases.

TRL keeps its loss, advantages, rewards and logging. fastmm changes how a prompt is processed, sampled from and scored.

The table leans on what TRL changes least. It wraps a method where it can, then intercepts a call by its
name, and matches a statement only as a last resort. TRL's own code for images needs no edit: the hooks hand TRL rows
without image columns and a rollout without images, so that code does not run.

No edit names a release. An edit that only some releases need has a trigger (`when`), and wherever the source has that
trigger, the edit must fit. Each trainer takes the sections that it has the code for, in the last lines.
"""

import ast

from fastmm.patches.rewriter.ast_edits import (
    After,
    Before,
    Delegate,
    Edit,
    Intercept,
    Replace,
    ReplaceBody,
    ReplaceElse,
)
from fastmm.patches.rewriter.matchers import (
    anywhere,
    assigns,
    call_of,
    call_with,
    calls,
    mentions,
    method,
    not_,
    reads,
    statement,
    takes,
)
from fastmm.patches.trainer.edits import (
    INIT,
    LOADING_THE_MODEL,
    MAKING_THE_REFERENCE,
    RESUMING,
    SAVING,
    Table,
    leaving_checkpointing_on,
)

ROLLOUT = "_generate_and_score_completions"
GENERATE = "_generate"
TURN = "_generate_single_turn"
TOKENIZE = "_tokenize_prompts"
TOOL_LOOP = "_tool_call_loop"
REWARDS = "_calculate_rewards"
MICROBATCH = "_prepare_inputs"
LOGPROBS = "_get_per_token_logps_and_entropies"
HIDDEN_STATES = "_get_last_hidden_state"
LOSS = "_compute_loss"

_WRAPPED = {
    INIT: "Accept lists of rows and fastmm's models, and attach the engine.",
    **SAVING,
    **RESUMING,
    "_get_dataloader": "Fetch each row once, and decode its media in the background.",
    "training_step": "Time the backward pass.",
    "prediction_step": "Average an evaluation's metrics over rows.",
    MICROBATCH: "Tell the engine which micro-batches follow.",
    ROLLOUT: "Turn each row into one prompt for its whole group.",
}
_WRAPPED_WITH_REWARDS = {**_WRAPPED, LOGPROBS: "Score through the engine."}
_WRAPPED_WITH_A_TEACHER = {**_WRAPPED, HIDDEN_STATES: "Run the student and the teacher through their engines."}

# Early releases sample inside the rollout, on padded tensors. Later ones have a method for it, which returns lists.
_SAMPLES_LISTS = method(TURN)
_SAMPLES_PADDED_BATCHES = not_(_SAMPLES_LISTS)

_VLLM_OR_TRANSFORMERS = statement(ast.If, mentions("use_vllm"), calls("generate", "generation_config"))
_HAS_TOOL_IMAGES = assigns("tool_images")


def _tests_the_head(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and calls("get_output_embeddings")(node.test)


_BUILDING_THE_TRAINER = (
    *LOADING_THE_MODEL,
    Edit(
        "suppress every placeholder token",
        INIT,
        Replace(
            statement(ast.Assign, mentions("suppress_tokens"), mentions("image_token_id")),
            "generation_kwargs['suppress_tokens'] = _fastmm.setup.placeholder_tokens(model)",
        ),
        when=method(INIT, mentions("suppress_tokens")),
    ),
    Edit(
        "build the training loader like any other",
        "get_train_dataloader",
        ReplaceBody("return self.fastmm.trl.train_dataloader()"),
        when=method("get_train_dataloader", calls("DataLoader")),
    ),
)


def _asking_why_rows_ended(name: str, rows: str) -> Edit:
    code = f"is_truncated = _fastmm.hooks.find_truncated(self.fastmm, {rows})"
    where = statement(ast.Assign, assigns("is_truncated"))
    return Edit("ask the sampler why each row ended", name, Replace(where, code), when=_SAMPLES_LISTS)


def _keeping_the_rollout(logprobs: str, images: str) -> Edit:
    """`logprobs` and `images` are the trainer's variables for those of its sampler and of its tools."""
    arguments = f"self.fastmm, prompts, prompt_ids_list, completion_ids_list, {logprobs}, {images}"
    code = f"images, tool_images = _fastmm.hooks.collect_rollout({arguments})"
    where = statement(ast.Assign, calls(GENERATE))
    return Edit("keep the sampled prompts for scoring", ROLLOUT, After(where, code), when=_SAMPLES_LISTS)


_SAMPLING = (
    *(
        Edit(
            "render each prompt once",
            name,
            Replace(
                statement(ast.Assign, calls("maybe_apply_chat_template")),
                "prompts_text = _fastmm.prompt_lookup.as_texts(self.fastmm.row_loader, self.fastmm.rows)",
            ),
            when=method(name, calls("maybe_apply_chat_template")),
        )
        for name in (ROLLOUT, TURN)
    ),
    Edit(
        "process each prompt alone",
        TOKENIZE,
        ReplaceBody(
            Delegate(
                "_fastmm.hooks.tokenize(self.fastmm)",
                passes=("prompts",),
                returns=("prompt_ids", "images", "multimodal_fields"),
            )
        ),
        when=method(TURN, takes("prompt_ids")),
    ),
    Edit(
        "sample through the engine",
        TURN,
        ReplaceElse(
            _VLLM_OR_TRANSFORMERS,
            Delegate(
                "_fastmm.hooks.generate_turn(self.fastmm)",
                passes=("prompts", "prompt_ids", "images"),
                ignores=("multimodal_fields", "has_tool_images"),
                returns=("prompt_ids", "completion_ids", "sampling_mask", "extra_fields", "forward_kwargs"),
            ),
        ),
        when=_SAMPLES_LISTS,
    ),
    _asking_why_rows_ended(GENERATE, "completion_ids"),
)

_SAMPLING_PADDED_BATCHES = (
    Edit(
        "process each prompt alone",
        ROLLOUT,
        Replace(
            statement(ast.Assign, assigns("prompt_inputs"), calls("processing_class")),
            "prompt_inputs = _fastmm.padded_batches.tokenize(self.fastmm, prompts)",
        ),
        when=_SAMPLES_PADDED_BATCHES,
    ),
    Edit(
        "sample through the engine",
        ROLLOUT,
        ReplaceElse(
            _VLLM_OR_TRANSFORMERS,
            "completion_ids, prompt_completion_ids = _fastmm.padded_batches.generate(self.fastmm, prompt_inputs)",
        ),
        when=_SAMPLES_PADDED_BATCHES,
    ),
    Edit(
        "keep the sampled prompts for scoring",
        ROLLOUT,
        Replace(
            statement(ast.Assign, assigns("is_eos")),
            "is_eos = _fastmm.padded_batches.collect_rollout(self.fastmm, prompt_inputs, prompts, completion_ids)",
        ),
        when=_SAMPLES_PADDED_BATCHES,
    ),
)

_TOOLS = (
    Edit(
        "give an environment decoded pictures",
        ROLLOUT,
        Intercept(call_of("reset"), "_fastmm.tools.reset(self.fastmm)"),
        when=method(ROLLOUT, calls("reset")),
    ),
    Edit(
        "show a tool's bare picture",
        TOOL_LOOP,
        Before(statement(ast.Assign, assigns("content"), reads("result")), "result = _fastmm.tools.as_content(result)"),
        when=method(TOOL_LOOP, _HAS_TOOL_IMAGES),
    ),
    *(
        Edit(
            "check what a tool returned",
            TOOL_LOOP,
            Intercept(
                call_of("_get_tool_suffix_ids"), f"_fastmm.tools.encode_replies(self.fastmm, idx_with_tool, {images})"
            ),
            when=method(TOOL_LOOP, calls("_get_tool_suffix_ids"), trigger),
        )
        for images, trigger in (("tool_images[idx_with_tool]", _HAS_TOOL_IMAGES), ("[]", not_(_HAS_TOOL_IMAGES)))
    ),
    Edit(
        "process a tool's image once",
        TOOL_LOOP,
        Replace(
            statement(ast.If, assigns("loop_multimodal_fields"), calls("image_processor")),
            "loop_multimodal_fields = {}",
        ),
        when=method(TOOL_LOOP, calls("image_processor")),
    ),
)

_SCORING_AND_REWARDS = (
    *MAKING_THE_REFERENCE,
    Edit(
        "allow an adapter on the head", INIT, Replace(_tests_the_head, ""), when=method(INIT, anywhere(_tests_the_head))
    ),
    _asking_why_rows_ended(ROLLOUT, "completion_ids_list"),
    Edit(
        "pass the samples to scoring", ROLLOUT, Intercept(call_of(LOGPROBS), "_fastmm.hooks.score_rollout(self.fastmm)")
    ),
    leaving_checkpointing_on(ROLLOUT),
    Edit(
        "measure KL from the starting adapter",
        ROLLOUT,
        Intercept(call_of("disable_adapter", "use_adapter"), "_fastmm.hooks.use_reference(self.fastmm)"),
    ),
    Edit("watch the rewards", ROLLOUT, Intercept(call_of(REWARDS), "_fastmm.hooks.compute_rewards(self.fastmm)")),
    Edit(
        "check each reward",
        REWARDS,
        Intercept(call_with("prompts", "completions"), "_fastmm.rewards.call_checked(self.fastmm)"),
    ),
)

# These stand at the call, and so also apply to a subclass's own rollout.
_MICROBATCHES = (
    Edit(
        "resample and log the groups",
        MICROBATCH,
        Intercept(call_of(ROLLOUT), "_fastmm.hooks.make_rollout(self.fastmm)"),
    ),
    Edit(
        "keep a group's rows together",
        MICROBATCH,
        Intercept(call_of("split_tensor_dict"), "_fastmm.hooks.split_into_microbatches(self.fastmm)"),
    ),
)

_COUNTING = statement(ast.AugAssign, mentions("_step"))

_RLOO = (
    Edit(
        "count each micro-batch once",  # one release counts twice, and so trains on every second one
        MICROBATCH,
        Replace(_COUNTING, "pass"),
        when=statement(ast.ClassDef, *(method(name, anywhere(_COUNTING)) for name in (MICROBATCH, "training_step"))),
    ),
    Edit(
        "reuse the log-probs of sampling",
        ROLLOUT,
        Intercept(
            call_of("score_rollout"),
            "_fastmm.rloo.score_as_sampled(self.fastmm)",
            within=statement(ast.Assign, assigns("old_per_token_logps")),
        ),
    ),
    Edit(
        "keep rounding out of the ratio",
        LOSS,
        After(
            statement(ast.Assign, assigns("old_logps")),
            "old_logps = _fastmm.rloo.on_policy(self.fastmm, inputs, old_logps, logps)",
        ),
    ),
)

_SHARDERS = ("prepare_deepspeed", "prepare_fsdp", "prepare_fsdp_teacher")

_DISTILLATION = (
    Edit(
        "shard only a teacher that has weights",
        INIT,
        Intercept(call_of(*_SHARDERS), "_fastmm.distillation.shard_teacher()"),
        when=method(INIT, anywhere(call_of(*_SHARDERS))),
    ),
    Edit(
        "give each teacher its own rows",
        LOSS,
        Intercept(call_of("_forward_redirection"), "_fastmm.distillation.for_rows(self.fastmm, scored)"),
        when=method(LOSS, assigns("scored")),
    ),
)

_LOGGING = (
    Edit(
        "log video and audio by name",
        ROLLOUT,
        Intercept(call_of("gather_object"), "_fastmm.logs.gather_with_media_named()"),
    ),
    Edit(
        "log speech by its sentence and its length",
        ROLLOUT,
        Before(
            statement(ast.Assign, calls(REWARDS)),
            "prompts_text = _fastmm.speech.texts_to_log(self.fastmm.trl, prompts, prompts_text)\n"
            "completions_text = _fastmm.speech.texts_to_log(self.fastmm.trl, completions, completions_text)",
        ),
        when=method(ROLLOUT, assigns("completions_text"), calls(REWARDS)),
    ),
    Edit(
        "return the metrics of an evaluation",
        "log",
        Replace(statement(ast.Assign, assigns("logs")), "logs.update(metrics)"),
        when=method("log", assigns("logs")),
    ),
)

# `_LOGGING` comes before the rewards' edit, which renames the call that it looks for.
_EVERY_TRAINER = (*_BUILDING_THE_TRAINER, *_SAMPLING, *_SAMPLING_PADDED_BATCHES, *_TOOLS, *_LOGGING, *_MICROBATCHES)

GRPO = Table(
    "GRPOTrainer",
    _WRAPPED_WITH_REWARDS,
    (*_EVERY_TRAINER, _keeping_the_rollout("sampling_per_token_logps_list", "images"), *_SCORING_AND_REWARDS),
)
RLOO = Table(
    "RLOOTrainer",
    _WRAPPED_WITH_REWARDS,
    (*_EVERY_TRAINER, _keeping_the_rollout("None", "None"), *_SCORING_AND_REWARDS, *_RLOO),
)
DISTILLATION = Table(
    "DistillationTrainer",
    _WRAPPED_WITH_A_TEACHER,
    (*_EVERY_TRAINER, _keeping_the_rollout("None", "images"), *_DISTILLATION),
)
