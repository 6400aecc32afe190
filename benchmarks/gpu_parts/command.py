"""`fastmm train` with its defaults on photographs, twice in one process, and `fastmm export` of the result."""

import json
import sys
import tempfile
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from measure import DEVICE
from PIL import Image, ImageOps

from fastmm.__main__ import main
from gpu_parts.checkpoints import model_name, random_checkpoint
from gpu_parts.context import Context
from gpu_parts.layers import require_sound_kernels
from support import oracle
from support.gpu_mode import gpu_mode
from support.shapes import QWEN3_VL_2B
from support.watching import watching

# Random weights answer nothing rightly, so the reward is one that varies.
REWARD = "def varied(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
SMALL = "--max_completion_length 3 --num_generations 2 --per_device_train_batch_size 2 --gradient_accumulation_steps 1"


def run(context: Context) -> None:
    model = random_checkpoint(context, QWEN3_VL_2B)
    device = nullcontext() if DEVICE == "cuda" else gpu_mode()
    with tempfile.TemporaryDirectory() as name, device, watching() as watch:
        folder = Path(name)
        train = f"train --model {model} --data {_write_rows(folder)} --reward {folder}/reward.py:varied"
        train += f" --output_dir {folder}/run {SMALL if context.small else ''}"
        with redirect_stdout(sys.stderr):
            for steps in (2, 3):  # the second resumes the first
                main([*train.split(), "--max_steps", str(steps)])
            main(["export", f"{folder}/run", f"{folder}/merged"])
        oracle.load_plain(folder / "merged")
    require_sound_kernels()

    (replays,) = watch.replays
    figure = f"{len(watch.kernels)} Triton kernels, {replays} replays, {watch.eager_steps} eager steps"
    figure = ". ".join([figure, *watch.slow_notices])
    passed = replays > 0 and "product_kernel" in watch.kernels and not (watch.eager_steps or watch.slow_notices)
    what = f"`fastmm train` on {model_name(context, QWEN3_VL_2B)} in 4 bits, resumed and exported"
    context.add_verdict(what, "", "", figure, passed)


def _write_rows(folder: Path) -> Path:
    """scikit-learn's two photographs, by danielbuechele and vultilion (CC BY 2.0), whole, mirrored and cropped."""
    from sklearn.datasets import load_sample_images

    rows: list[dict[str, object]] = []
    for pixels in load_sample_images().images:
        photograph = Image.fromarray(pixels)
        for picture in (photograph, ImageOps.mirror(photograph), photograph.crop((100, 50, 500, 400))):
            picture.save(folder / f"{len(rows)}.jpg")
            rows.append({"prompt": [{"role": "user", "content": "What is this?"}], "image": f"{len(rows)}.jpg"})
    (folder / "reward.py").write_text(REWARD)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"
