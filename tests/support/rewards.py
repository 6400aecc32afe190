"""Scoring one reply with a reward function."""


def score(reward, text, answer, **columns):
    """The reward of a reply, which must be the same for a string and for a chat message."""
    columns = {name: [value] for name, value in columns.items()}
    (as_chat,) = reward(completions=[[{"role": "assistant", "content": text}]], answer=[answer], **columns)
    assert reward(completions=[text], answer=[answer], trainer_state=None, **columns) == [as_chat]
    return as_chat
