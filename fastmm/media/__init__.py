"""Opens and decodes images, audio and video."""

MEDIA = ("image", "video", "audio")  # in the order in which a row's columns are put into its prompt
