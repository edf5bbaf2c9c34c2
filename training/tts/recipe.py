"""The settings of a TTS model's training run."""

from dataclasses import dataclass, field
from typing import Any

from ..loop.recipe import Recipe
from .decoder import DecoderRecipe
from .utterances import UtteranceRecipe


@dataclass
class TTSRecipe(Recipe):
    """A TTS model's recipe.

    Attributes:
        model: A saved TTS model to fine-tune, as for `load_tts`. None starts from scratch.
        codec: For a new model, the codec that made the tokens. By default, the one that their record names.
        token_options: Options that the tokens must have been made with.
        config: Fields of `LaceTTSConfig`.
        generation: Fields of `Sampling`, to save with the model.
    """

    model: str | None = None
    codec: str | None = None
    token_options: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)
    data: UtteranceRecipe = field(default_factory=UtteranceRecipe)
    decoder: DecoderRecipe = field(default_factory=DecoderRecipe)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data.tokens is None and self.data.source is None:
            raise ValueError("The recipe needs data.tokens=FOLDER of `lace tokenize`, or data.source=FOLDER of clips.")
        if self.decoder.crops and self.data.source is None:
            raise ValueError("Tuning the decoder needs the audio. Give data.source=FOLDER, or set decoder.crops=0.")
