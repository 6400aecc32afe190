"""The table of fastmm's changes to TRL's `GRPOTrainer`: one table for all releases.

TRL keeps its loss, advantages, rewards and logging. fastmm changes how a prompt is processed, sampled from and scored.

The table leans on what TRL changes least. It wraps a method (`WRAPPED`) where it can, then intercepts a call by its
name, and matches a statement only as a last resort. TRL's own code for images needs no edit: the hooks hand TRL rows
without image columns and a rollout without images, so that code does not run.

No edit names a release. An edit that only some releases need has a trigger (`when`), and wherever the source has that
trigger, the edit must fit. In the edited code, `_fastmm` is this package and `self.fastmm` is the trainer's `RunState`.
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

INIT = "__init__"
ROLLOUT = "_generate_and_score_completions"
GENERATE = "_generate"
TURN = "_generate_single_turn"
TOKENIZE = "_tokenize_prompts"
TOOL_LOOP = "_tool_call_loop"
REWARDS = "_calculate_rewards"
MICROBATCH = "_prepare_inputs"
LOGPROBS = "_get_per_token_logps_and_entropies"

# Each wrapped method, and the reason. Its wrapper is the function in `hooks` that has its name, without underscores.
WRAPPED = {
    INIT: "Accept lists of rows and fastmm's models, and attach the engine.",
    "train": "Save the finished steps, whatever ends the run.",
    "_save_checkpoint": "Write each checkpoint whole or not at all.",
    "_save_optimizer_and_scheduler": "Store the KL reference in each checkpoint.",
    "_load_from_checkpoint": "Restore the KL reference and the input settings.",
    "_get_dataloader": "Fetch each row once, and decode its media in the background.",
    "training_step": "Time the backward pass.",
    "prediction_step": "Average an evaluation's metrics over rows.",
    MICROBATCH: "Tell the engine which micro-batches follow.",
    ROLLOUT: "Turn each row into one prompt for its whole group.",
    LOGPROBS: "Score through the engine.",
}

# Early releases sample inside the rollout, on padded tensors. Later ones have a method for it, which returns lists.
_SAMPLES_LISTS = method(TURN)
_SAMPLES_PADDED_BATCHES = not_(_SAMPLES_LISTS)

_VLLM_OR_TRANSFORMERS = statement(ast.If, mentions("use_vllm"), calls("generate", "generation_config"))
_HAS_TOOL_IMAGES = assigns("tool_images")


def _adds_a_reference_adapter(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and mentions("beta")(node.test) and calls("add_adapter")(node)


def _tests_the_head(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and calls("get_output_embeddings")(node.test)


_BUILDING_THE_TRAINER = (
    Edit(
        "load an Omni model's thinker",
        INIT,
        Intercept(call_of("create_model_from_path"), "_fastmm.setup.load_model()"),
        when=calls("create_model_from_path"),
    ),
    Edit(
        "copy the reference model from the policy",
        INIT,
        Replace(
            statement(ast.Assign, mentions("ref_model"), reads("model_init_kwargs")),
            "self.ref_model = _fastmm.setup.frozen_copy(model)",
        ),
    ),
    Edit("leave out the reference adapter", INIT, Replace(_adds_a_reference_adapter, ""), when=calls("add_adapter")),
    Edit(
        "keep the adapter's precision",
        INIT,
        Replace(statement(ast.If, mentions("requires_grad"), mentions("bfloat16")), ""),
        when=method(INIT, mentions("bfloat16")),
    ),
    Edit(
        "allow an adapter on the head", INIT, Replace(_tests_the_head, ""), when=method(INIT, anywhere(_tests_the_head))
    ),
    Edit(
        "fit the precision to the model and the GPU",
        INIT,
        Before(statement(ast.Expr, calls("__init__")), "_fastmm.setup.fit_precision(args, model)"),
    ),
    Edit(
        "suppress every placeholder token",
        INIT,
        Replace(
            statement(ast.Assign, mentions("suppress_tokens"), mentions("image_token_id")),
            "generation_kwargs['suppress_tokens'] = _fastmm.setup.placeholder_tokens(model)",
        ),
        when=mentions("suppress_tokens"),
    ),
    Edit(
        "build the training loader like any other",
        "get_train_dataloader",
        ReplaceBody("return self.fastmm.trl.train_dataloader()"),
        when=method("get_train_dataloader", calls("DataLoader")),
    ),
)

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
    *(
        Edit(
            "ask the sampler why each row ended",
            name,
            Replace(
                statement(ast.Assign, assigns("is_truncated")),
                f"is_truncated = _fastmm.hooks.find_truncated(self.fastmm, {rows})",
            ),
            when=_SAMPLES_LISTS,
        )
        for name, rows in ((GENERATE, "completion_ids"), (ROLLOUT, "completion_ids_list"))
    ),
    Edit(
        "keep the sampled prompts for scoring",
        ROLLOUT,
        After(
            statement(ast.Assign, calls(GENERATE)),
            "images, tool_images = _fastmm.hooks.collect_rollout("
            "self.fastmm, prompts, prompt_ids_list, completion_ids_list, sampling_per_token_logps_list, images)",
        ),
        when=_SAMPLES_LISTS,
    ),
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
    Edit(
        "pass the samples to scoring", ROLLOUT, Intercept(call_of(LOGPROBS), "_fastmm.hooks.score_rollout(self.fastmm)")
    ),
    Edit(
        "leave checkpointing on",
        ROLLOUT,
        Intercept(call_of("disable_gradient_checkpointing"), "_fastmm.scoring.leave_checkpointing_on()"),
        when=calls("disable_gradient_checkpointing"),
    ),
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
    # These two stand at the call, and so also apply to a subclass's own rollout.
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
        when=method(ROLLOUT, assigns("completions_text")),
    ),
    Edit(
        "return the metrics of an evaluation",
        "log",
        Replace(statement(ast.Assign, assigns("logs")), "logs.update(metrics)"),
        when=method("log", assigns("logs")),
    ),
)

# `_LOGGING` comes before the rewards' edit, which renames the call that it looks for.
EDITS = (*_BUILDING_THE_TRAINER, *_SAMPLING, *_SAMPLING_PADDED_BATCHES, *_TOOLS, *_LOGGING, *_SCORING_AND_REWARDS)
