"""Every change that fastmm makes to `GRPOTrainer`, in one table for all releases of TRL.

TRL keeps its loss, advantages, rewards and logging. What changes is how a prompt is processed, sampled
from and scored. No edit names a release. An edit that only some releases need has a trigger (`when`), and wherever the
source has that trigger, the edit must fit.

In the edited code, `_fastmm` is this package, and `self.fastmm` is the trainer's `RunState`.
"""

import ast

from fastmm.patches.rewriter.ast_edits import (
    Append,
    Before,
    Delegate,
    Edit,
    Forbid,
    Intercept,
    Prepend,
    Replace,
    ReplaceBody,
    ReplaceElse,
)
from fastmm.patches.rewriter.matchers import anywhere, assigns, calls, mentions, method, not_, reads, statement, takes

INIT = "__init__"
ROLLOUT = "_generate_and_score_completions"
GENERATE = "_generate"
TURN = "_generate_single_turn"
TOKENIZE = "_tokenize_prompts"
TOOL_LOOP = "_tool_call_loop"
REWARDS = "_calculate_rewards"
MICROBATCH = "_prepare_inputs"
LOGPROBS = "_get_per_token_logps_and_entropies"
FULL_LOGPROBS = "_full_logits_logps"

# TRL has sampled in three ways: inside the rollout on padded tensors, in a method that takes messages, and in a method
# that takes token ids. Exactly one of these triggers matches any source.
SAMPLES_PADDED_BATCHES = not_(method(TURN))
SAMPLES_FROM_TOKEN_IDS = method(TURN, takes("prompt_ids"))
SAMPLES_FROM_MESSAGES = method(TURN, not_(takes("prompt_ids")))
SAMPLES_LISTS = method(TURN)

_VLLM_OR_TRANSFORMERS = statement(ast.If, mentions("use_vllm"), calls("generate", "generation_config"))
_SECOND_PROCESSOR_PASS = statement(ast.If, assigns("forward_kwargs"), calls("processing_class"))
_LOADS_THE_REFERENCE = statement(ast.Assign, mentions("ref_model"), reads("model_init_kwargs"))
_HAS_TOOL_IMAGES = assigns("tool_images")
_BF16_ADAPTER = statement(ast.If, mentions("requires_grad"), mentions("bfloat16"))

# The batch's media, cut into rows. With fastmm, `pixel_values` holds each row's `Sample`, and these hold nothing.
_MEDIA_ARGUMENTS = (
    "image_grid_thw",
    "image_position_ids",
    "image_sizes",
    "mm_token_type_ids",
    "num_images",
    "num_tiles",
    "pixel_attention_mask",
    "pixel_position_ids",
    "spatial_shapes",
    "token_type_ids",
)
_SCORE = Delegate(
    "_fastmm.hooks.score(self.fastmm)",
    passes=(
        *("model", "input_ids", "attention_mask", "logits_to_keep", "batch_size"),
        *("compute_entropy", "compute_aux_loss", "pixel_values", "sampling_mask"),
    ),
    ignores=_MEDIA_ARGUMENTS,
    returns=("logps", "entropies", "aux_loss"),
    only_if="_fastmm.hooks.can_score(pixel_values)",
)
_TURN_RESULTS = ("prompt_ids", "completion_ids", "logprobs", "sampling_mask", "extra_fields", "forward_kwargs")


def _runs_the_processor(node: ast.AST) -> bool:
    """A call of the processor, or of any of its parts, other than to decode tokens."""
    if not isinstance(node, ast.Call):
        return False
    called = ast.unparse(node.func)
    return called.startswith("self.processing_class") and not called.endswith("decode")


def _adds_a_reference_adapter(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and mentions("beta")(node.test) and calls("add_adapter")(node)


def _tests_the_head(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and calls("get_output_embeddings")(node.test)


_BUILDING_THE_TRAINER = (
    Edit(
        "accept a list as the dataset",
        INIT,
        Prepend(
            "train_dataset = _fastmm.setup.as_dataset(train_dataset)\n"
            "eval_dataset = _fastmm.setup.as_dataset(eval_dataset)"
        ),
    ),
    Edit(
        "default to the processor that the model was loaded with",
        INIT,
        Prepend("processing_class = _fastmm.setup.default_processor(model, processing_class)"),
    ),
    Edit("switch off what the engine replaces", INIT, Prepend("_fastmm.setup.switch_off_replaced_features(args)")),
    Edit(
        "copy the reference model from the policy",
        INIT,
        Replace(_LOADS_THE_REFERENCE, "self.ref_model = _fastmm.setup.frozen_copy(model)"),
    ),
    Edit("add no reference adapter", INIT, Replace(_adds_a_reference_adapter, ""), when=calls("add_adapter")),
    Edit(
        "load an Omni model's thinker",
        INIT,
        Intercept("create_model_from_path", "_fastmm.setup.load_model()"),
        when=calls("create_model_from_path"),
    ),
    Edit("keep the adapter's precision", INIT, Replace(_BF16_ADAPTER, ""), when=method(INIT, mentions("bfloat16"))),
    Edit(
        "need no record of warnings, which transformers 5 lacks",
        INIT,
        Replace(statement(ast.Assign, mentions("warnings_issued")), "_fastmm.setup.silence_token_estimate(model)"),
        when=mentions("warnings_issued"),
    ),
    Edit(
        "suit the arguments and the model to each other",
        INIT,
        Before(statement(ast.Expr, calls("__init__")), "_fastmm.setup.suit_to_each_other(args, model)"),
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
        "allow an adapter on the head", INIT, Replace(_tests_the_head, ""), when=method(INIT, anywhere(_tests_the_head))
    ),
    Edit("attach the engine", INIT, Append("_fastmm.setup.attach(self)")),
    Edit(
        "build the training loader like any other",
        "get_train_dataloader",
        ReplaceBody("return self.fastmm.trl.train_dataloader()"),
        when=method("get_train_dataloader", calls("DataLoader")),
    ),
)

_PROMPTS_AND_SAMPLING = (
    Edit("take the rows in", ROLLOUT, Prepend("inputs = _fastmm.hooks.load_prompts(self.fastmm, inputs)")),
    Edit(
        "place no image twice",
        ROLLOUT,
        Replace(statement(ast.If, assigns("images"), mentions("image"), mentions("images")), "images = None"),
        when=SAMPLES_LISTS,
    ),
    *(
        Edit(
            "render no prompt twice",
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
        when=SAMPLES_FROM_TOKEN_IDS,
    ),
    Edit(
        "sample through the engine",
        TURN,
        ReplaceElse(
            _VLLM_OR_TRANSFORMERS,
            Delegate(
                "_fastmm.hooks.generate(self.fastmm)",
                passes=("prompt_ids", "images"),
                ignores=("multimodal_fields", "num_generations", "has_tool_images"),
                returns=_TURN_RESULTS,
            ),
        ),
        when=SAMPLES_FROM_TOKEN_IDS,
    ),
    Edit(
        "sample through the engine",
        TURN,
        ReplaceElse(
            _VLLM_OR_TRANSFORMERS,
            Delegate(
                "_fastmm.hooks.tokenize_and_generate(self.fastmm)",
                passes=("prompts",),
                ignores=("images",),
                returns=_TURN_RESULTS,
            ),
        ),
        when=SAMPLES_FROM_MESSAGES,
    ),
    Edit(
        "process no tool's image twice",
        TOOL_LOOP,
        Replace(
            statement(ast.If, assigns("loop_multimodal_fields"), calls("image_processor")),
            "loop_multimodal_fields = {}",
        ),
        when=method(TOOL_LOOP, calls("image_processor")),
    ),
    Edit(
        "give an environment decoded pictures",
        ROLLOUT,
        Intercept("reset", "_fastmm.tools.reset(self.fastmm)"),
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
            Intercept("_get_tool_suffix_ids", f"_fastmm.tools.encode_replies(self.fastmm, idx_with_tool, {images})"),
            when=method(TOOL_LOOP, calls("_get_tool_suffix_ids"), trigger),
        )
        for images, trigger in (("tool_images[idx_with_tool]", _HAS_TOOL_IMAGES), ("[]", not_(_HAS_TOOL_IMAGES)))
    ),
    *(
        Edit(
            "ask the sampler why each row ended",
            name,
            Replace(
                statement(ast.Assign, assigns("is_truncated")),
                f"is_truncated = _fastmm.hooks.find_truncated(self.fastmm, {rows})",
            ),
            when=SAMPLES_LISTS,
        )
        for name, rows in ((GENERATE, "completion_ids"), (ROLLOUT, "completion_ids_list"))
    ),
    Edit(
        "reuse the sampled prompt",
        ROLLOUT,
        Before(
            statement(ast.Assign, assigns("num_images"), calls("len")),
            "forward_kwargs, images = _fastmm.hooks.collect_rollout("
            "self.fastmm, prompts, prompt_ids_list, completion_ids_list, sampling_per_token_logps_list, images)",
        ),
        when=SAMPLES_LISTS,
    ),
    Edit(
        "process no prompt twice",
        ROLLOUT,
        Replace(_SECOND_PROCESSOR_PASS, ""),
        when=method(TURN, not_(assigns("forward_kwargs"))),
    ),
    Edit(
        "process no prompt twice",
        TURN,
        Replace(_SECOND_PROCESSOR_PASS, "forward_kwargs = {}"),
        when=method(TURN, assigns("forward_kwargs")),
    ),
    Edit("count no tiles", ROLLOUT, Replace(statement(ast.If, assigns("num_tiles")), ""), when=assigns("num_tiles")),
    Edit("rebuild no token types", ROLLOUT, Replace(statement(ast.If, assigns("mm_ids")), ""), when=assigns("mm_ids")),
)

_PADDED_BATCHES = (
    Edit(
        "place no image twice",
        ROLLOUT,
        Replace(statement(ast.Assign, assigns("has_images")), "has_images = False"),
        when=SAMPLES_PADDED_BATCHES,
    ),
    Edit(
        "process each prompt alone",
        ROLLOUT,
        Replace(
            statement(ast.Assign, assigns("prompt_inputs"), calls("processing_class")),
            "prompt_inputs = _fastmm.padded_batches.tokenize(self.fastmm, prompts)",
        ),
        when=SAMPLES_PADDED_BATCHES,
    ),
    Edit(
        "sample through the engine",
        ROLLOUT,
        ReplaceElse(
            _VLLM_OR_TRANSFORMERS,
            "completion_ids, prompt_completion_ids = _fastmm.padded_batches.generate(self.fastmm, prompt_inputs)",
        ),
        when=SAMPLES_PADDED_BATCHES,
    ),
    Edit(
        "ask the sampler why each row ended",
        ROLLOUT,
        Replace(
            statement(ast.Assign, assigns("is_eos")),
            "is_eos = _fastmm.padded_batches.find_ends(self.fastmm, prompt_inputs, completion_ids)",
        ),
        when=SAMPLES_PADDED_BATCHES,
    ),
    Edit(
        "reuse the sampled prompt",
        ROLLOUT,
        Before(
            statement(ast.Assign, assigns("logits_to_keep")),
            "prompt_inputs = _fastmm.padded_batches.collect_rollout("
            "self.fastmm, prompt_inputs, prompts, completion_ids_list)",
        ),
        when=SAMPLES_PADDED_BATCHES,
    ),
)

_REWARDS_AND_SCORING = (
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
    Edit("watch the rewards", ROLLOUT, Intercept(REWARDS, "_fastmm.hooks.compute_rewards(self.fastmm)")),
    Edit("check each reward", REWARDS, Intercept("reward_func", "_fastmm.rewards.call_checked(self.fastmm)")),
    Edit(
        "check each async reward",
        REWARDS,
        Intercept("func", "_fastmm.rewards.call_checked(self.fastmm)"),
        when=method(REWARDS, mentions("run_coroutine_threadsafe")),
    ),
    Edit("log video and audio by name", ROLLOUT, Intercept("gather_object", "_fastmm.prompt_lookup.gather_for_logs()")),
    Edit(
        "leave checkpointing on",
        ROLLOUT,
        Intercept("disable_gradient_checkpointing", "_fastmm.scoring.leave_checkpointing_on()"),
        when=calls("disable_gradient_checkpointing"),
    ),
    *(
        Edit(
            "measure KL from the starting adapter",
            ROLLOUT,
            Intercept(switch, "_fastmm.hooks.use_reference(self.fastmm)"),
            when=method(ROLLOUT, calls(switch)),
        )
        for switch in ("disable_adapter", "use_adapter")
    ),
    Edit(
        "count only the tokens that get a loss",
        ROLLOUT,
        Before(statement(ast.Return), "_fastmm.hooks.count_loss_tokens(self.fastmm, output)"),
        when=method(ROLLOUT, assigns("num_items_in_batch")),
    ),
    Edit(
        "return the metrics of an evaluation",
        "log",
        Replace(statement(ast.Assign, assigns("logs")), "logs.update(metrics)"),
        when=method("log", assigns("logs")),
    ),
    Edit("resample and log the groups", MICROBATCH, Intercept(ROLLOUT, "_fastmm.hooks.make_rollout(self.fastmm)")),
    Edit(
        "cut no media into rows",
        MICROBATCH,
        Intercept("split_pixel_values_by_grid", "_fastmm.microbatches.keep_media_whole()"),
    ),
    Edit(
        "keep a group's rows together",
        MICROBATCH,
        Intercept("split_tensor_dict", "_fastmm.hooks.split_into_microbatches(self.fastmm)"),
    ),
    Edit(
        "join no media",
        MICROBATCH,
        Intercept("unsplit_pixel_values_by_grid", "_fastmm.microbatches.keep_media_whole()"),
    ),
    Edit(
        "know which micro-batches follow",
        MICROBATCH,
        Before(
            statement(ast.Assign, assigns("inputs"), mentions("_buffered_inputs")),
            "_fastmm.hooks.begin_microbatch(self.fastmm)",
        ),
    ),
    Edit("score through the engine", LOGPROBS, Prepend(_SCORE), when=not_(method(FULL_LOGPROBS))),
    Edit("score through the engine", FULL_LOGPROBS, Prepend(_SCORE), when=method(FULL_LOGPROBS)),
)

# A call that the edits above had missed would give scoring other tokens or media than sampling had.
_LAST_CHECK = tuple(
    Edit("leave no call of the processor in the step", name, Forbid(_runs_the_processor), when=method(name))
    for name in (ROLLOUT, GENERATE, TURN)
)

EDITS = (*_BUILDING_THE_TRAINER, *_PROMPTS_AND_SAMPLING, *_PADDED_BATCHES, *_REWARDS_AND_SCORING, *_LAST_CHECK)

# TRL may only inherit these methods, and have no source for them. The function of the same name in `hooks` wraps each.
WRAPPED = (
    *("train", "_save_checkpoint", "_save_optimizer_and_scheduler", "_load_from_checkpoint"),
    *("_get_dataloader", "training_step", "prediction_step"),
)
