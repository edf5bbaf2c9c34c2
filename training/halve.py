"""Store a trained model in half precision, to be run in float32. The bundled models are made this way.

python training/halve.py runs/lace-mini/model lace_hf/checkpoints/lace-mini

A TTS model must be on a bundled codec, and is stored with that codec's name in place of its weights.
"""

import argparse
import shutil
from pathlib import Path

from lace_hf import LaceCodecModel, load_codec
from lace_hf.codec.fingerprint import weights_digest
from lace_hf.hub.bundled import BUNDLED_CODECS
from lace_hf.tts.loading import load_model
from lace_hf.utils.atomic import atomic_folder
from lace_hf.utils.errors import one_line_errors


def halve(source: str, target: str) -> None:
    """Write the model of `source` to the new folder `target`, at half the size."""
    model = load_model(source)
    codec = model if isinstance(model, LaceCodecModel) else model.codec
    if model is codec:
        codec.config.token_fingerprints = None
    else:
        digests = {weights_digest(load_codec(name)): name for name in BUNDLED_CODECS}
        if weights_digest(codec) not in digests:
            raise ValueError(f"{source} holds a codec of its own, which half precision would change.")
        model.config.bundled_codec = digests[weights_digest(codec)]
    # The model itself stays in float32, which is then the dtype that its config asks for.
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.half())
    weights = {name: tensor.half() for name, tensor in model.state_dict().items() if not name.startswith("codec.")}
    with atomic_folder(target) as folder:
        model.save_pretrained(folder, state_dict=weights)
        if (record := Path(source, "training.json")).exists():
            shutil.copy(record, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="the folder of a saved model")
    parser.add_argument("target", help="a new folder")
    with one_line_errors("halve"):
        halve(**vars(parser.parse_args()))
