"""The settings of a TTS model's training run."""

from dataclasses import dataclass, field
from typing import Any

from ..recipe import Recipe
from .decoder_tuning import DecoderRecipe
from .utterances import UtteranceRecipe


@dataclass
class TTSRecipe(Recipe):
    """A TTS model's recipe.

    Attributes:
        model: A saved TTS model to fine-tune, as for `load_tts`. None starts from scratch.
        grow_from: A saved TTS model, whose weights a new model starts with wherever their names and shapes agree.
        codec: For a new model, the codec that made the tokens. By default, the one that their record names.
        token_options: Options that the tokens must have been made with.
        config: Fields of `LaceTTSConfig`, and for a new model the `decoder` of `from_codec`.
        generation: Fields of `Sampling`, to save with the model.
        freeze_text: Whether the phoneme embeddings, and all that `track_phonemes` adds, stay as they are. Minutes of
            speech hold too few words to teach them.
    """

    model: str | None = None
    grow_from: str | None = None
    codec: str | None = None
    token_options: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)
    freeze_text: bool = False
    data: UtteranceRecipe = field(default_factory=UtteranceRecipe)
    decoder: DecoderRecipe = field(default_factory=DecoderRecipe)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data.tokens is None and self.data.source is None:
            raise ValueError("The recipe needs data.tokens=FOLDER of `lace tokenize`, or data.source=FOLDER of clips.")
        if self.data.speeds and self.data.source is None:
            raise ValueError("Other speeds need the audio. Give data.source=FOLDER, or set data.speeds=[].")
        if not all(0.5 <= speed <= 2 for speed in self.data.speeds):
            raise ValueError(f"data.speeds must be from 0.5 to 2, not {self.data.speeds}.")
        if self.model and self.grow_from:
            raise ValueError("Give model, to fine-tune it, or grow_from, to start a new one, and not both.")
        if self.freeze_text and self.model is None:
            raise ValueError("A new model has yet to learn to read. Give model=, or set freeze_text=false.")
        if self.decoder.crops and self.data.source is None:
            raise ValueError("Tuning the decoder needs the audio. Give data.source=FOLDER, or set decoder.crops=0.")
