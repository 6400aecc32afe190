"""Every change that fastmm makes to `GRPOTrainer`. `_fastmm` is the module `seams`, or before TRL 1 `older`.

TRL keeps its loss, advantages, rewards, logging and checkpoints. What changes is how a prompt is processed, sampled
from and scored. A row's `Prompt` travels in the place where TRL kept `pixel_values`, so that a subclass which hands
that entry on keeps working.
"""

import ast

from fastmm.patches.rewriter.ast_edits import (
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

SUPPORTED = "0.20 to 0.24, and 1.20"

_GENERATION = "_generate_and_score_completions"
_SCORING = "_get_per_token_logps_and_entropies"
_SAMPLING = statement(ast.With, calls("generate", "generation_config"))
_SCORE = (
    "if _fastmm.engine_takes(pixel_values): return _fastmm.score("
    "self, model, pixel_values, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy{more})"
)

_EVERY_VERSION = (
    Edit(
        "accept a list as the dataset",
        "__init__",
        Prepend("train_dataset, eval_dataset = _fastmm.as_dataset(train_dataset), _fastmm.as_dataset(eval_dataset)"),
    ),
    Edit(
        "suit the arguments to the machine and the model",
        "__init__",
        Before(statement(ast.Expr, calls("__init__")), "_fastmm.suit_arguments(args, model.config)"),
    ),
    Edit("attach the engine", "__init__", Append("_fastmm.attach(self)")),
    Edit("save before an evaluation fails", "prediction_step", Intercept("_prepare_inputs", "guarded")),
    Edit("take the rows in", _GENERATION, Prepend("inputs = _fastmm.take(self, inputs)")),
    Edit("check each reward", "_calculate_rewards", Intercept("reward_func", "call_reward")),
    Edit("watch the rewards", _GENERATION, Intercept("_calculate_rewards", "watch_rewards")),
    Edit("cut no media into rows", "_prepare_inputs", Intercept("split_pixel_values_by_grid", "unless_whole")),
    Edit("join no media", "_prepare_inputs", Intercept("unsplit_pixel_values_by_grid", "unless_whole")),
)

_NO_IMAGE_TWICE = Edit(
    "place no image twice",
    _GENERATION,
    Replace(statement(ast.If, assigns("images"), mentions("image"), mentions("images")), "images = None"),
)

EDITS = (
    *_EVERY_VERSION,
    Edit(
        "suppress every placeholder token",
        "__init__",
        Replace(
            statement(ast.Assign, mentions("suppress_tokens"), mentions("image_token_id")),
            "generation_kwargs['suppress_tokens'] = _fastmm.placeholder_tokens(model)",
        ),
    ),
    Edit("load an Omni model's thinker", "__init__", Intercept("create_model_from_path", "load_model")),
    Edit("decode training rows ahead", "get_train_dataloader", Intercept("_get_dataloader", "loader")),
    Edit("decode evaluation rows ahead", "get_eval_dataloader", Intercept("_get_dataloader", "loader")),
    Edit("save before a step fails", "training_step", Intercept("training_step", "guarded")),
    _NO_IMAGE_TWICE,
    Edit("process each prompt alone", "_tokenize_prompts", ReplaceBody("return _fastmm.tokenize(self, prompts)")),
    Edit(
        "sample through the engine",
        "_generate_single_turn",
        Replace(
            _SAMPLING,
            "completion_ids, logprobs, sampling_mask = "
            "_fastmm.sample(self, prompt_ids, images), None, _fastmm.frames(self)",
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
    Edit("check each async reward", "_calculate_rewards", Intercept("func", "call_reward")),
    Edit("log video and audio by name", _GENERATION, Intercept("redact_secrets", "for_logs")),
    Edit("keep a group's rows together", "_prepare_inputs", Intercept("permute_sequence_dict", "regroup")),
    Edit("score through the engine", _SCORING, Prepend(_SCORE.format(more=", compute_aux_loss, sampling_mask"))),
)

_BEFORE_1 = (
    *_EVERY_VERSION,
    Edit("decode training rows ahead", "get_train_dataloader", ReplaceBody("return _fastmm.train_loader(self)")),
    Edit("measure KL from the starting adapter", _GENERATION, Intercept("disable_adapter", "reference")),
    Edit("keep a group's rows together", "_prepare_inputs", Intercept("shuffle_sequence_dict", "regroup")),
    Edit("score through the engine", _SCORING, Prepend(_SCORE.format(more=""))),
)

_LISTS = (
    *_BEFORE_1,
    _NO_IMAGE_TWICE,
    Edit(
        "sample through the engine",
        "_generate_single_turn",
        Prepend("if not self.use_vllm: return _fastmm.sample_lists(self, prompts)"),
    ),
    Edit(
        "reuse the sampled prompt",
        _GENERATION,
        Before(
            statement(ast.Assign, assigns("num_images")),
            "forward_kwargs, images = _fastmm.for_scoring("
            "self, prompts, prompt_ids_list, completion_ids_list, sampling_per_token_logps_list, images)",
        ),
    ),
    Edit(
        "count a row without images",
        _GENERATION,
        Replace(
            statement(ast.Assign, assigns("num_images")),
            "images = images and [img_list or [] for img_list in images]\n"
            "num_images = images and [len(img_list) for img_list in images]",
        ),
    ),
    *(
        Edit(
            "know every end token",
            method,
            Replace(
                statement(ast.Assign, assigns("eos_and_pad")), "eos_and_pad = [*self.eos_token_ids, self.pad_token_id]"
            ),
        )
        for method in ("_generate", _GENERATION)
    ),
)

_PADDED = (
    *_BEFORE_1,
    Edit(
        "place no image twice",
        _GENERATION,
        Replace(statement(ast.Assign, assigns("has_images")), "has_images = False"),
    ),
    Edit(
        "render no prompt twice",
        _GENERATION,
        Replace(statement(ast.Assign, calls("maybe_apply_chat_template")), "prompts_text = _fastmm.prompt_texts(self)"),
    ),
    Edit(
        "process each prompt alone",
        _GENERATION,
        Replace(
            statement(ast.Assign, assigns("prompt_inputs"), calls("processing_class")),
            "prompt_inputs = _fastmm.padded_prompts(self, prompts)",
        ),
    ),
    Edit(
        "sample through the engine",
        _GENERATION,
        Replace(
            _SAMPLING,
            "completion_ids, prompt_completion_ids = _fastmm.sample_padded(self, prompt_inputs)",
            whole_block=True,
        ),
    ),
    Edit(
        "know every end token",
        _GENERATION,
        Replace(statement(ast.Assign, assigns("is_eos")), "is_eos = _fastmm.ends(self, completion_ids)"),
    ),
)

OLDER = {(0, 20): _PADDED, (0, 21): _PADDED, (0, 22): _PADDED, (0, 23): _PADDED, (0, 24): _LISTS}
INHERITED = {"_get_dataloader": "loader", "training_step": "guarded"}  # method -> seam, in the older versions
