"""The kinds of media, in the order in which a row's columns are put into its prompt."""

MEDIA = ("image", "video", "audio")
