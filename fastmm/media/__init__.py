"""Opening and decoding images, audio and video."""
