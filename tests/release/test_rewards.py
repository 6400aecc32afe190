import json

import fastmm
from fastmm.cli.inputs import reward_named


def test_trls_accuracy_reward_can_be_named_and_reads_a_files_numbers(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Half of 8?", "answer": 4}))
    reward, row = reward_named("trl.rewards:accuracy_reward"), fastmm.load_data(tmp_path / "rows.jsonl")[0]
    completions = [[{"role": "assistant", "content": rf"\boxed{{{value}}}"}] for value in (4, 5)]
    assert reward(completions=completions, solution=[row["solution"]] * 2) == [1, 0]
