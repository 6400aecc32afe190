"""The slower notebooks run from top to bottom, with their settings cell switched to a small model and local data."""

import runpy
import zipfile

import psutil
from datasets import Dataset, DatasetDict
from jupyter_client.manager import start_new_kernel

from fastmm.__main__ import main
from fastmm.patches.trainer.recovery import output_dir
from support import oracle
from support.data import picture, write_receipts
from support.media import frames, tone, write_audio, write_video
from support.notebooks import cauldron, execute, run, tool_model
from support.processes import ROOT


def test_zoom_grpo(checkpoint, tmp_path):
    model = tool_model(checkpoint, tmp_path)
    text = run(tmp_path, "zoom_grpo", 2, False, MODEL=model, BUDGET=8, **cauldron(tmp_path))
    assert "Held-out reward" in text


def test_multi_image_grpo_in_two_processes(checkpoint, tmp_path):
    settings = {"MODEL": checkpoint("qwen3_vl"), "NEW_TOKENS": 4, "PROCESSES": 2}
    text = run(tmp_path, "multi_image_grpo", **settings, **cauldron(tmp_path))
    assert text.count("in 2 processes") == text.count("Held-out reward") == 1
    oracle.load_plain(checkpoint("qwen3_vl"), tmp_path / "out/adapter")


TRAINING_CELL = """
import fastmm
from trl import GRPOConfig, GRPOTrainer

def train(steps, resume):
    model, processor = fastmm.FastModel.from_pretrained(MODEL, load_in_4bit=False)
    model = fastmm.FastModel.get_peft_model(model)
    sizes = dict(num_generations=2, per_device_train_batch_size=2, max_completion_length=2)
    args = GRPOConfig("out", max_steps=steps, logging_steps=1, report_to="none", **sizes)
    trainer = GRPOTrainer(model, Remainder(), args, ROWS, processing_class=processor)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.state.log_history[-2]["reward"], trainer.state.global_step
"""
REWARD_CELL = """
BASE, ROWS = 100, [{"prompt": [{"role": "user", "content": f"{n}?"}]} for n in range(8)]
class Remainder:
    __name__ = "remainder"
    def __call__(self, completion_ids, **_):
        return [BASE + sum(ids) % 7 for ids in completion_ids]
"""


def test_a_cells_reward_reaches_the_processes_and_the_stop_button_saves(checkpoint, tmp_path):
    kernel, client = start_new_kernel(cwd=tmp_path)
    printed = []

    def run_cell(code, stop_at=None):
        def show(message):
            printed.append(message["content"].get("text", ""))
            if stop_at and stop_at in printed[-1]:
                kernel.interrupt_kernel()

        return client.execute_interactive(code, output_hook=show, timeout=600)["content"].get("ename")

    try:
        assert run_cell(f"MODEL = {checkpoint('llama')!r}{REWARD_CELL}") is None and run_cell(TRAINING_CELL) is None
        assert run_cell("fastmm.launch(train, 9999, False, processes=2)", stop_at="step 3 ") == "KeyboardInterrupt"
        (saved,) = output_dir.checkpoints(tmp_path / "out")
        assert output_dir.fault_of(saved) is None and not psutil.Process(kernel.provisioner.pid).children()
        steps = output_dir.step_of(saved) + 1
        assert run_cell(f"reward, step = fastmm.launch(train, {steps}, True, processes=2)") is None
        assert run_cell(f"assert 100 <= reward < 107 and step == {steps}") is None
        assert "".join(printed).count(f"Resuming from out/{saved.name}") == 1
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_sft_then_grpo(checkpoint, tmp_path):
    text = run(tmp_path, "sft_then_grpo", MODEL=checkpoint("qwen3_vl"), WARMUP_STEPS=2, **cauldron(tmp_path))
    assert "model.safetensors" in text
    oracle.load_plain(tmp_path / "out/merged")


def test_receipts(checkpoint, tmp_path):
    data = {"DATA": str(write_receipts(tmp_path / "scans", 10)), "COLUMNS": {}, "ROWS": 8, "HELD_OUT": 2}
    outputs = execute(tmp_path, "receipts", MODEL=checkpoint("qwen3_vl"), STEPS=1, NEW_TOKENS=4, **data)
    text = "".join(output.get("text", "") for output in outputs)
    assert "0 fault(s)" in text and text.count("95% interval") == 2 and "scored with these weights already" in text
    assert any("json_fields" in output.get("data", {}).get("text/html", "") for output in outputs)
    oracle.load_plain(tmp_path / "out/served")


def test_the_receipts_example_reads_a_folder_and_the_hubs_columns(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("subprocess.call", lambda words: main(words[3:]))
    rows = [{"image": picture(number), "entities": {"total": f"{number}.00"}, "words": ["a"]} for number in range(10)]
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: DatasetDict(train=Dataset.from_list(rows)))
    small = f"--model {checkpoint('qwen3_vl')} --held_out 2 --limit 8 --steps 1"
    for out, source in {"of-hub": "", "of-folder": write_receipts(tmp_path / "scans", 10)}.items():
        monkeypatch.setattr("sys.argv", f"receipts.py {source} {small} --out {out}".split())
        runpy.run_path(ROOT / "examples/receipts.py", run_name="__main__")
        assert "json_fields" in (tmp_path / out / "comparison.html").read_text()
        oracle.load_plain(tmp_path / out / "served")


def test_video_audio_grpo(checkpoint, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", frames(4), sound=tone(1))
    for actor in (1, 2):
        with zipfile.ZipFile(tmp_path / f"{actor}.zip", "w") as archive:
            for start in ("01-01-03", "01-01-08", "02-01-03"):
                archive.write(clip, f"Actor_0{actor}/{start}-01-01-01-0{actor}.mp4")
    data = {"ARCHIVE": f"{tmp_path.as_uri()}/{{}}.zip", "ACTORS": [1], "HELD_OUT_ACTOR": 2}
    text = run(tmp_path, "video_audio_grpo", 1, MODEL=checkpoint("qwen2_5_omni"), STEPS=2, **data)
    assert "audio" in text and len(list(tmp_path.glob("out/clips/*/*/*.mp4"))) == 4


def test_speech_grpo(speech_checkpoints, tmp_path):
    sentences = [{"normalized_text": f"This is sentence number {number}."} for number in range(6)]
    Dataset.from_list(sentences).to_parquet(tmp_path / "data" / "train.parquet")
    data = {"DATASET": str(tmp_path / "data"), "SUBSET": "default", "SPLIT": "train", "COLUMN": "normalized_text"}
    sizes = {"ROWS": 4, "HELD_OUT": 2, "STEPS": 1, "GROUP": 2, "PROMPTS": 1, "FRAMES": 4, "FULL": True}
    models = {"MODEL": str(speech_checkpoints / "base"), "JUDGE": "openai/whisper-tiny"}
    text = run(
        tmp_path, "speech_grpo", 1, False, VOICE=write_audio(tmp_path / "voice.wav", tone(1)), **models, **data, **sizes
    )
    assert "paired gain" in text and (tmp_path / "out/model/speech_tokenizer/model.safetensors").exists()


def test_gpu_check(tmp_path):
    (tmp_path / "checkout").symlink_to(ROOT)
    *_, shown = execute(tmp_path, "gpu_check", OPTIONS="--small layers")
    assert "| layers | 8-bit dequantisation |" in shown["data"]["text/markdown"]
