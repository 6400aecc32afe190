"""Every change that fastmm makes to `GRPOTrainer`. `_fastmm` is the module `seams`.

TRL keeps its loss, advantages, rewards, logging and checkpoints. What changes is how a prompt is processed, sampled
from and scored. A row's `Prompt` travels in the place where TRL kept `pixel_values`, so that a subclass which hands
that entry on keeps working.
"""

import ast

from fastmm.patches.rewrite import (
    Append,
    Before,
    Edit,
    Intercept,
    Prepend,
    Replace,
    ReplaceBody,
    assigns,
    calls,
    mentions,
    statement,
)

SUPPORTED = "1.20"

_GENERATION = "_generate_and_score_completions"

EDITS = (
    Edit(
        "accept a list as the dataset",
        "__init__",
        Prepend("train_dataset, eval_dataset = _fastmm.as_dataset(train_dataset), _fastmm.as_dataset(eval_dataset)"),
    ),
    Edit(
        "suppress every placeholder token",
        "__init__",
        Replace(
            statement(ast.Assign, mentions("suppress_tokens"), mentions("image_token_id")),
            "generation_kwargs['suppress_tokens'] = _fastmm.placeholder_tokens(model)",
        ),
    ),
    Edit(
        "keep Gemma 3 out of fp16",
        "__init__",
        Before(statement(ast.Expr, calls("__init__")), "_fastmm.choose_precision(args, model)"),
    ),
    Edit("attach the engine", "__init__", Append("_fastmm.attach(self)")),
    Edit("load an Omni model's thinker", "__init__", Intercept("create_model_from_path", "load_model")),
    Edit("decode training rows ahead", "get_train_dataloader", Intercept("_get_dataloader", "loader")),
    Edit("decode evaluation rows ahead", "get_eval_dataloader", Intercept("_get_dataloader", "loader")),
    Edit("save before a step fails", "training_step", Intercept("training_step", "guarded")),
    Edit("save before an evaluation fails", "prediction_step", Intercept("_prepare_inputs", "guarded")),
    Edit("take the rows in", _GENERATION, Prepend("inputs = _fastmm.take(self, inputs)")),
    Edit(
        "place no image twice",
        _GENERATION,
        Replace(statement(ast.If, assigns("images"), mentions("image"), mentions("images")), "images = None"),
    ),
    Edit("process each prompt alone", "_tokenize_prompts", ReplaceBody("return _fastmm.tokenize(self, prompts)")),
    Edit(
        "sample through the engine",
        "_generate_single_turn",
        Replace(
            statement(ast.With, calls("generate", "generation_config")),
            "completion_ids, logprobs, sampling_mask = _fastmm.sample(self, prompt_ids, images), None, None",
            whole_block=True,
        ),
    ),
    Edit(
        "reuse the sampled prompt",
        _GENERATION,
        Replace(
            statement(ast.If, assigns("forward_kwargs"), calls("processing_class")),
            "forward_kwargs, images = _fastmm.for_scoring("
            "self, prompts, prompt_ids_list, completion_ids_list, sampling_per_token_logps_list, images)",
        ),
    ),
    Edit("count no tiles", _GENERATION, Replace(statement(ast.If, assigns("num_tiles")), "")),
    Edit("rebuild no token types", _GENERATION, Replace(statement(ast.If, assigns("mm_ids")), "")),
    Edit("leave checkpointing on", _GENERATION, Intercept("disable_gradient_checkpointing", "skip_context")),
    Edit("check each reward", "_calculate_rewards", Intercept("reward_func", "call_reward")),
    Edit("check each async reward", "_calculate_rewards", Intercept("func", "call_reward")),
    Edit("watch the rewards", _GENERATION, Intercept("_calculate_rewards", "watch_rewards")),
    Edit("log video and audio by name", _GENERATION, Intercept("redact_secrets", "for_logs")),
    Edit("cut no media into rows", "_prepare_inputs", Intercept("split_pixel_values_by_grid", "unless_whole")),
    Edit("join no media", "_prepare_inputs", Intercept("unsplit_pixel_values_by_grid", "unless_whole")),
    Edit("keep a group's rows together", "_prepare_inputs", Intercept("permute_sequence_dict", "regroup")),
    Edit(
        "score through the engine",
        "_get_per_token_logps_and_entropies",
        Prepend(
            "if _fastmm.engine_takes(pixel_values):"
            " return _fastmm.score(self, model, pixel_values, input_ids, attention_mask, logits_to_keep, batch_size,"
            " compute_entropy, compute_aux_loss, sampling_mask)"
        ),
    ),
)
