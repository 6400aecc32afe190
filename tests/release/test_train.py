from pathlib import Path

import pytest

from support.processes import start_python

SMALL = "--max_completion_length 3 --num_generations 4 --gradient_accumulation_steps 1 --warmup_steps 0"


@pytest.mark.slow
def test_one_ctrl_c_ends_a_command_whose_reward_hangs_in_a_thread_pool_with_its_steps_saved(project):
    hanging = """
import os, signal, threading, concurrent.futures
def judge():
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()
def judged(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 1:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            threading.Timer(0.2, pool.submit, [judge]).start()
            threading.Event().wait()
    return [sum(ids) % 7 for ids in completion_ids]
"""
    Path("hanging.py").write_text(hanging)
    job = "train --model model --data rows.jsonl --output_dir new --reward hanging.py:judged"
    process = start_python("-m", "fastmm", *f"{job} {SMALL}".split())
    try:
        errors = process.communicate(timeout=300)[1]
    finally:
        process.kill()
    assert process.returncode == 130 and Path("new/checkpoint-1").is_dir(), errors
