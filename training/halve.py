"""Store a trained codec in half precision, to be run in float32. The bundled models are made this way.

python training/halve.py runs/lace-mini/model lace_hf/checkpoints/lace-mini
"""

import argparse
import shutil
from pathlib import Path

from lace_hf import LaceCodecModel
from lace_hf.atomic import atomic_folder
from lace_hf.cli.errors import one_line_errors


def halve(source: str, target: str) -> None:
    """Write the model of `source` to the new folder `target`, at half the size."""
    model = LaceCodecModel.from_pretrained(source)
    model.config.fingerprints = None
    # The model itself stays in float32, which is then the dtype that its config asks for.
    model.half().float()
    with atomic_folder(target) as folder:
        model.save_pretrained(folder, state_dict={name: tensor.half() for name, tensor in model.state_dict().items()})
        if (record := Path(source, "training.json")).exists():
            shutil.copy(record, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="the folder of a saved codec")
    parser.add_argument("target", help="a new folder")
    with one_line_errors("halve"):
        halve(**vars(parser.parse_args()))
