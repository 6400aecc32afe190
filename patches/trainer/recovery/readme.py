"""Keeping a README.md of the user's, where TRL and PEFT would write their model cards."""

import re
from collections.abc import Callable
from pathlib import Path

from transformers import Trainer

from fastmm.patches.rewriter.apply import wrap_method
from fastmm.utils.scoped import override_attr

_GENERATED = re.compile(rb"---\s.*?(generated_from_trainer|library_name: peft).*?\n---", re.DOTALL)  # front matter


def keep_users_readme(trainer_class: type[Trainer]) -> None:
    """Wrap the two methods that write a model card."""
    wrap_method(trainer_class, "create_model_card", _create_model_card)
    wrap_method(trainer_class, "save_model", _save_model)


def _create_model_card(trainer: Trainer, create: Callable[..., None], *args: object, **kwargs: object) -> None:
    """TRL calls this for each checkpoint. A run then leaves even a generated card, which may have been edited."""
    readme = Path(trainer.args.output_dir, "README.md")
    is_in_run = hasattr(trainer, "fastmm_guard")
    if not _is_users(readme) and not (is_in_run and readme.exists()):
        create(*args, **kwargs)


def _save_model(
    trainer: Trainer, save: Callable[..., None], output_dir: str | None = None, *args: object, **kwargs: object
) -> None:
    if not _is_users(Path(output_dir or trainer.args.output_dir, "README.md")):
        return save(output_dir, *args, **kwargs)
    with override_attr(trainer.model, "create_or_update_model_card", lambda folder: None):
        return save(output_dir, *args, **kwargs)


def _is_users(readme: Path) -> bool:
    return readme.is_file() and not _GENERATED.match(readme.read_bytes())
