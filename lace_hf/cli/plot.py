"""`lace plot`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from ..audio import open_audio, read_mono
from ..codec.loading import load_codec
from ..utils.atomic import check_free
from ..utils.extras import needs_extra
from .options import Action, add_codec_options, add_force, add_model, codec_options

_LONGEST_SECONDS = 120


def plot(parser: ArgumentParser) -> Action:
    """Draw a clip's spectrogram, with each layer's segments beneath it."""
    parser.add_argument("input", type=Path, help=f"an audio file of up to {_LONGEST_SECONDS} s; channels are mixed")
    parser.add_argument("output", type=Path, help="a .png, .svg or .pdf file")
    add_model(parser)
    add_force(parser)
    add_codec_options(parser)

    def run(arguments: Namespace) -> None:
        with needs_extra("eval"):
            from ..evaluation.plots import plot_segments, save_figure

        check_free(arguments.output, arguments.force)
        with open_audio(arguments.input) as source:
            if source.frames > _LONGEST_SECONDS * source.samplerate:
                raise ValueError(f"{arguments.input} is longer than the {_LONGEST_SECONDS} s that a plot can show.")
        codec = load_codec(arguments.model)
        config = codec.config
        audio = read_mono(arguments.input, config.sampling_rate)
        tokens = codec.encode(torch.from_numpy(audio)[None, None], **codec_options(arguments, config))
        figure = plot_segments(audio, config.sampling_rate, tokens.durations[0], config.frame_rate)
        save_figure(figure, arguments.output, arguments.force)

    return run
