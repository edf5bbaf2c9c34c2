"""Random inputs for the tiny TTS models."""

import torch

from lace_hf.quantization.segments import stack_padded

SPEECH = ("audio_codes", "durations", "phoneme_moves")


def random_tokens(segments, layers=4):
    return torch.randint(32, (1, layers, segments)), torch.randint(1, 5, (1, 1, segments)).repeat(1, layers, 1)


def example(phonemes=5, reference=6, segments=7, layers=4):
    inputs = {"input_ids": torch.randint(1, 50, (1, phonemes)), "attention_mask": torch.ones(1, phonemes, dtype=int)}
    inputs["reference_codes"], inputs["reference_durations"] = random_tokens(reference, layers)
    inputs["audio_codes"], inputs["durations"] = random_tokens(segments, layers)
    return inputs | {"phoneme_moves": torch.randint(2, (1, segments))}


def collate(items):
    return {name: stack_padded([item[name][0] for item in items]) for name in items[0]}


def prompt(*sizes, **more):
    return {name: value for name, value in example(*sizes, **more).items() if name not in SPEECH}
