"""Rows that were processed alone make the batch that the processor makes of them together."""

import numpy as np
import torch
import transformers as tf

from fastmm.prompts.batching import batched


def test_sounds_that_had_no_mask_alone_get_the_processors():
    extractor = tf.Phi4MultimodalFeatureExtractor()
    sounds = [np.sin(np.arange(samples, dtype="float32")) for samples in (8000, 4000)]
    options = {"sampling_rate": 16000, "return_tensors": "pt"}
    found, expected = batched(extractor([sound], **options) for sound in sounds), extractor(sounds, **options)
    mask = expected["audio_attention_mask"]
    assert found["audio_attention_mask"].equal(mask) and not mask.all()
    torch.testing.assert_close(found["audio_input_features"][mask], expected["audio_input_features"][mask])
