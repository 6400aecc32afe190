import ast
import dataclasses
import importlib
import inspect
import shutil
import traceback
from pathlib import Path

import pytest
import torch
import transformers
import trl
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

import fastmm
from fastmm.patches.online import patch
from fastmm.patches.online.edits import GRPO
from fastmm.patches.rewriter import apply
from fastmm.patches.rewriter.ast_edits import NoMatch, rewrite
from fastmm.patches.trainer.tables import IS_OURS
from fastmm.utils.gpu import Card
from support.data import image_rows, text_rows
from support.gpu_mode import gpu_mode
from support.processes import python
from support.runs import config, load, make_trainer, one_step

SOURCE = inspect.getsource(grpo_trainer)
WHERE = "import inspect; print(inspect.getsourcefile(inspect.unwrap(GRPOTrainer._prepare_inputs)))"


def patched_file():
    return inspect.unwrap(GRPOTrainer._prepare_inputs).__code__.co_filename


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    with monkeypatch.context() as scope:
        scope.setenv("FASTMM_CACHE_DIR", str(tmp_path / "cache"))
        yield tmp_path / "cache"
    patch.patch_grpo(grpo_trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "from trl import GRPOTrainer, GRPOConfig; import fastmm",
        "import fastmm; from trl import GRPOTrainer, GRPOConfig",
        "import fastmm, importlib, trl.trainer.grpo_trainer as module; from trl import GRPOConfig;"
        "GRPOTrainer = importlib.reload(module).GRPOTrainer",
    ],
    ids=["TRL first", "fastmm first", "TRL reloaded"],
)
def test_any_order_of_imports_patches(imports, tmp_path):
    script = f"{imports}; assert GRPOConfig('out', use_vision=False).use_vision is False; {WHERE}"
    assert Path(python("-c", script, cwd=tmp_path, FASTMM_CACHE_DIR=tmp_path / "cache").strip()).parent.name == "cache"


def test_reloading_patches_once_and_a_subclass_may_call_super(checkpoint):
    before = inspect.unwrap(GRPOTrainer._prepare_inputs).__code__, GRPOConfig.__init__
    importlib.reload(importlib.reload(fastmm))
    assert (inspect.unwrap(GRPOTrainer._prepare_inputs).__code__, GRPOConfig.__init__) == before
    calls = []

    class Mine(GRPOTrainer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)

        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            calls.append(torch.is_grad_enabled())
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)

    one_step(checkpoint("llava"), *image_rows(2), trainer_class=Mine).assert_exact()
    assert calls == [False, True, True]


@pytest.mark.slow
def test_eight_processes_start_at_once_on_an_empty_cache(tmp_path):
    # They are forked once what the patch needs is loaded, so that they reach the cache together.
    script = f"""
import multiprocessing
from trl import GRPOTrainer
forking = multiprocessing.get_context("fork")
gate, printing = forking.Barrier(8), forking.Lock()

def start():
    gate.wait()
    import fastmm
    with printing:
        {WHERE}

processes = [forking.Process(target=start) for _ in range(8)]
for process in processes:
    process.start()
for process in processes:
    process.join()
    assert process.exitcode == 0
"""
    names = python("-c", script, FASTMM_CACHE_DIR=tmp_path / "cache").splitlines()
    (file,) = (tmp_path / "cache").iterdir()
    assert names == [str(file)] * 8
    assert file.read_text().partition("\n")[2] == rewrite(SOURCE, "GRPOTrainer", GRPO.edits, IS_OURS)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text.replace(b"_fastmm.building.fit_precision(args, model)", b"pass"),
        lambda _: b"\xff",
    ],
    ids=["truncated", "edited", "binary"],
)
def test_a_damaged_cache_file_is_rebuilt(cache_folder, damage):
    patch.patch_grpo(grpo_trainer)
    file = Path(patched_file())
    whole = file.read_bytes()
    file.write_bytes(damage(whole))
    patch.patch_grpo(grpo_trainer)
    assert file.parent == cache_folder and file.read_bytes() == whole


def test_a_whole_file_is_reused_and_a_stale_one_is_not(cache_folder):
    old_name, old = apply.cached_source("x", ["old"], lambda: "a = 1\n")
    assert apply.cached_source("x", ["old"], lambda: pytest.fail("rebuilt")) == (old_name, old)
    new_name, new = apply.cached_source("x", ["new"], lambda: "a = 2\n")
    shutil.copy(old_name, new_name)
    assert apply.cached_source("x", ["new"], lambda: "a = 2\n")[1] == new != old


def test_a_cache_that_cannot_be_written_falls_back_to_memory(cache_folder, checkpoint, said):
    cache_folder.write_text("A file in the folder's place stops root too, which a read-only mode would not.")
    patch.patch_grpo(grpo_trainer)
    assert patched_file().startswith("<fastmm>") and "FASTMM_CACHE_DIR" in said[0]
    one_step(checkpoint("llava"), *image_rows(1)).assert_exact()


def test_the_default_cache_is_the_users_not_the_working_directory(cache_folder, monkeypatch, tmp_path):
    monkeypatch.delenv("FASTMM_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Path(apply.cached_source("x", [], lambda: "")[0]).parent == tmp_path / "fastmm"


def test_a_traceback_shows_the_rewritten_line(checkpoint):
    with pytest.raises(ZeroDivisionError) as caught:
        make_trainer(*load(checkpoint("llama")), text_rows(1)[0], extra={"reward_funcs": lambda **_: 1 / 0}).train()
    frame = next(frame for frame in traceback.extract_tb(caught.tb) if frame.filename == patched_file())
    assert "_fastmm.hooks.make_rollout(self.fastmm" in frame.line


def test_formatting_and_comments_do_not_change_the_rewrite():
    reformatted = ast.unparse(ast.parse(SOURCE)).replace("\n    def ", "\n    # a comment\n\n    def ")
    assert reformatted != SOURCE
    assert rewrite(reformatted, "GRPOTrainer", GRPO.edits) == rewrite(SOURCE, "GRPOTrainer", GRPO.edits)


@pytest.mark.parametrize(
    ("old", "new", "edit"),
    [
        ("unwrapped_model.generate(", "unwrapped_model.produce(", "sample through the engine"),
        ("def _tokenize_prompts(", "def _encode(", "process each prompt alone"),
        ("prompt_ids_list", "ids_per_row", "keep the sampled prompts"),
        ("= split_tensor_dict(", "= cut(", "keep a group's rows together"),
        ("return completion_ids, logprobs, sampling_mask", "return completion_ids, routes", "sample through.*routes"),
        ("num_generations):\n", "num_generations, padded_ids=None):\n", "sample through.*parameter padded_ids"),
    ],
)
def test_an_edit_that_does_not_fit_is_named(old, new, edit):
    assert old in SOURCE
    with pytest.raises(NoMatch, match=edit):
        rewrite(SOURCE.replace(old, new), "GRPOTrainer", GRPO.edits)


def test_a_parameter_and_a_result_that_only_vllm_uses_need_no_edit():
    renamed = SOURCE.replace("num_generations", "group_size").replace("sampling_mask", "candidates")
    assert "return (_fastmm_result.completion_ids, None, None)" in rewrite(renamed, "GRPOTrainer", GRPO.edits)


def test_a_trainer_without_a_method_to_wrap_or_a_carrier_is_named():
    class WithoutImages(GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, model, media=None): ...

    with pytest.raises(NoMatch, match="takes neither pixel_values nor images"):
        patch.check_wrappable(WithoutImages, GRPO)
    with pytest.raises(NoMatch, match=r"could not wrap GRPOTrainer\._generate_and_score_completions"):
        patch.check_wrappable(transformers.Trainer, GRPO)


def test_an_unknown_scoring_argument_is_refused_once_it_is_switched_on(checkpoint):
    class Newer(GRPOTrainer):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            return super()._get_per_token_logps_and_entropies(*args, routes=self.routes, **kwargs)

    trainer = make_trainer(*load(checkpoint("llama")), text_rows(1)[0], trainer_class=Newer)
    trainer.routes = None
    assert trainer.train().global_step == 1
    trainer.routes = [1]
    with pytest.raises(fastmm.PatchError, match="cannot score with `routes`"):
        trainer.train()


@pytest.mark.slow
def test_an_unknown_trl_is_refused_and_left_whole(tmp_path):
    shutil.copytree(Path(trl.__file__).parent, tmp_path / "trl")
    (tmp_path / "trl/trainer/grpo_trainer.py").write_text(SOURCE.replace("= split_tensor_dict(", "= cut("))
    script = """
import inspect
from trl import GRPOConfig, GRPOTrainer
try:
    import fastmm
except RuntimeError as error:
    print(type(error).__name__, error)
methods = [inspect.unwrap(method) for method in vars(GRPOTrainer).values() if inspect.isfunction(method)]
assert {method.__code__.co_filename for method in methods} == {inspect.getfile(GRPOTrainer)}
assert not hasattr(GRPOConfig, "use_vision")
"""
    message = python("-c", script, cwd=tmp_path)
    assert all(part in message for part in ("PatchError", "keep a group's rows", trl.__version__, "supports TRL"))


def test_a_newer_release_that_every_edit_fits_trains_with_one_notice(checkpoint, monkeypatch, said):
    patch.patch_grpo(grpo_trainer)
    assert not said
    monkeypatch.setattr(trl, "__version__", "1.99.0.dev0")
    patch.patch_grpo(grpo_trainer)
    patch.patch_grpo(grpo_trainer)
    one_step(checkpoint("llava"), *image_rows(1)).assert_exact()
    assert sum("TRL 1.99.0.dev0 is outside the releases" in line for line in said) == 1


@pytest.mark.slow
def test_saved_arguments_open_without_fastmm(tmp_path):
    torch.save(config(use_vision=True), tmp_path / "training_args.bin")
    script = (
        "import sys, torch; sys.modules['fastmm'] = None;"
        "args = torch.load('training_args.bin', weights_only=False); print(type(args).__name__, args.use_vision)"
    )
    assert python("-c", script, cwd=tmp_path).split() == ["GRPOConfig", "True"]


def test_importing_loads_nothing_heavy_and_needs_no_gpu_triton_or_network():
    script = (
        "import sys; sys.modules['triton'] = sys.modules['socket'] = None; import fastmm;"
        "print({'torch', 'transformers', 'trl', 'peft', 'numpy'} & set(sys.modules))"
    )
    assert python("-c", script, CUDA_VISIBLE_DEVICES="").strip() == "set()"


def test_use_vision_is_an_ordinary_field(tmp_path):
    assert config().use_vision is None
    assert config(use_vision=False).to_dict()["use_vision"] is False
    assert "use_vision" in inspect.signature(GRPOConfig).parameters
    assert "use_vision" in {field.name for field in dataclasses.fields(GRPOConfig)}
    assert not hasattr(trl.RewardConfig, "use_vision")
    (parsed,) = transformers.HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(["--use_vision", "true"])
    assert parsed.use_vision is True
    with pytest.raises(ValueError, match="None, True or False"):
        config(use_vision="yes")


@pytest.mark.parametrize(
    ("native_bf16", "expected"), [(False, (False, True)), (True, (None, False))], ids=["T4", "A40"]
)
def test_the_default_precision_suits_the_gpu(monkeypatch, native_bf16, expected):
    from fastmm.patches.trainer.config import _default_precision

    args = config()
    args.bf16 = None
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    with gpu_mode(card=Card("any", 8 if native_bf16 else 7)):
        _default_precision(args)
    assert (args.bf16, args.fp16) == expected
