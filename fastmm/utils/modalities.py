"""The kinds of media, and the special codes of speech, which prompts and models must agree on."""

MEDIA = ("image", "video", "audio")  # in the order in which a row's columns are put into its prompt

# In place of a code, in a speech prompt: a position with text alone, and the one that takes the speaker's vector.
NO_CODE, SPEAKER = -1, -2
