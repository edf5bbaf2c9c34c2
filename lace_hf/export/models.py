"""`export_model`: any model to a folder of ONNX graphs."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..atomic import PARTIAL_PREFIX, atomic_folder
from ..codec.modeling_lace_codec import LaceCodecModel
from ..hub.card import CREDITS_FILE
from ..hub.source import Source
from ..interrupts import interrupts_held
from ..tts.modeling_lace_tts import LaceTTSForCausalLM
from ..tts.onnx_model import CODEC_WEIGHTS, EXPORT_TYPE, PROMPT_GRAPH, STEP_GRAPH, ExportedTTS
from .codec import DESCRIPTION_NAME, GRAPH_NAME, export_decoder
from .graph import check_extra
from .tts import write_tts

_DECODER_FILES = {GRAPH_NAME, DESCRIPTION_NAME}
_VOICE_FILES = {PROMPT_GRAPH, STEP_GRAPH, CODEC_WEIGHTS, CREDITS_FILE, "config.json", *_DECODER_FILES}


def export_model(
    model: LaceCodecModel | LaceTTSForCausalLM,
    folder: str | os.PathLike[str],
    int8: bool | None = None,
    overwrite: bool = False,
    *,
    num_quantizers: int | None = None,
    float16: bool = False,
) -> None:
    """Write a TTS model for `load_tts` to run in ONNX Runtime, or a codec's decoder as `export_decoder` does.

    Args:
        folder: A new or empty one. It gets all the files or none.
        int8: Whether a TTS model's step has 8-bit weights, which it has by default. A decoder never has.
        overwrite: Replace an earlier export. A folder that holds anything else is never replaced.
        num_quantizers, float16: For a codec, as in `export_decoder`.
    """
    check_extra()
    if isinstance(model, ExportedTTS):
        raise ValueError("This model is an ONNX export already. Export the model that it was made from.")
    if not isinstance(model, LaceCodecModel | LaceTTSForCausalLM):
        is_a_name = isinstance(model, str | os.PathLike)
        hint = "Load it with load_codec or load_tts" if is_a_name else "Merge any adapter first: merge_and_unload()"
        raise TypeError(f"{type(model).__name__} is no codec or TTS model. {hint}.")
    if int8 and isinstance(model, LaceCodecModel):
        raise ValueError("int8 is for a TTS model. For a smaller decoder, choose float16.")
    if (float16 or num_quantizers is not None) and isinstance(model, LaceTTSForCausalLM):
        raise ValueError("float16 and num_quantizers are for a codec's decoder, and this is a TTS model.")
    with _replacing(Path(folder), overwrite) as partial:
        if isinstance(model, LaceCodecModel):
            export_decoder(model, partial, num_quantizers=num_quantizers, float16=float16)
        else:
            write_tts(model, partial, int8 is not False)


@contextmanager
def _replacing(folder: Path, overwrite: bool) -> Iterator[Path]:
    """As `atomic_folder`, but an earlier export may be there. It stays until the new one is whole."""
    old = _earlier_export(folder)
    if not old:
        with atomic_folder(folder) as partial:
            yield partial
        return
    if not overwrite:
        raise FileExistsError(
            f"{folder} holds an export already. To replace it, pass --force (in Python, overwrite=True)."
        )
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder) as scratch:
        yield Path(scratch)
        with interrupts_held():
            for path in old:
                path.unlink(missing_ok=True)
            for path in list(Path(scratch).iterdir()):
                path.replace(folder / path.name)


def _earlier_export(folder: Path) -> list[Path]:
    """Its files, if the folder holds one and nothing else."""
    paths = [each for each in folder.glob("*") if not each.name.startswith(PARTIAL_PREFIX)]
    # A large graph keeps its weights in a second file.
    names = {each.name.replace(".onnx.data", ".onnx") for each in paths}
    is_decoder = (
        names == _DECODER_FILES and {"format_version", "fingerprints"} <= _read(folder, DESCRIPTION_NAME).keys()
    )
    is_voice = names <= _VOICE_FILES and _read(folder, "config.json").get("model_type") == EXPORT_TYPE
    return paths if (is_decoder or is_voice) and all(each.is_file() for each in paths) else []


def _read(folder: Path, name: str) -> dict[str, Any]:
    """Nothing, if the file is missing or of another kind."""
    try:
        return Source(folder).settings(name)
    except (ValueError, FileNotFoundError):
        return {}
