"""Store a trained model in half precision, to be run in float32. The bundled models are made this way.

python training/halve.py runs/lace-mini/model lace_hf/checkpoints/lace-mini

A TTS model on a bundled codec is stored with that codec's name in place of its weights. One whose decoder was tuned
keeps its codec, without the codebooks that it does not use.
"""

import argparse
import copy
import shutil
from pathlib import Path

import torch

from lace_hf import LaceCodecModel, LaceTTSForCausalLM, load_codec
from lace_hf.atomic import atomic_folder
from lace_hf.codec.fingerprint import token_weights, weights_digest
from lace_hf.hub.bundled import BUNDLED_CODECS
from lace_hf.tts.loading import load_model
from lace_hf.utils import one_line_errors


def convert_to_float16(source: str, target: str) -> None:
    """Write the model of `source` to the new folder `target`, at half the size."""
    model = load_model(source)
    if isinstance(model, LaceCodecModel):
        model.config.token_fingerprints = None
    else:
        digests = {weights_digest(load_codec(name)): name for name in BUNDLED_CODECS}
        model.config.bundled_codec = digests.get(weights_digest(model.codec))
        if not model.config.bundled_codec:
            if not all(torch.equal(each, each.half().float()) for each in token_weights(model.codec.backbone)):
                raise ValueError(f"{source} holds a codec of its own, whose tokens half precision would change.")
            model = _without_unused_codebooks(model)
    # The model itself stays in float32, which is then the dtype that its config asks for.
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.half())
    weights = {name: tensor.half() for name, tensor in model.state_dict().items()}
    if getattr(model.config, "bundled_codec", None):
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith("codec.")}
    with atomic_folder(target) as folder:
        model.save_pretrained(folder, state_dict=weights)
        if (record := Path(source, "training.json")).exists():
            shutil.copy(record, folder)


def _without_unused_codebooks(model: LaceTTSForCausalLM) -> LaceTTSForCausalLM:
    config = copy.deepcopy(model.config)
    config.codec_config.update({"num_codebooks": model.num_layers, "token_fingerprints": None})
    smaller = LaceTTSForCausalLM(config).eval()
    weights = model.state_dict()
    smaller.load_state_dict({name: weights[name] for name in smaller.state_dict()})
    smaller.generation_config = model.generation_config
    # The layers that it has mean what they did, so the token sets that it was trained on still fit it.
    names = [*model.codec.fingerprints(), *smaller.codec.fingerprints()]
    smaller.codec.config.token_fingerprints = list(dict.fromkeys(names))
    return smaller


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="the folder of a saved model")
    parser.add_argument("target", help="a new folder")
    with one_line_errors("halve"):
        convert_to_float16(**vars(parser.parse_args()))
