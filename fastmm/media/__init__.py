"""Opens and decodes images, audio and video."""
