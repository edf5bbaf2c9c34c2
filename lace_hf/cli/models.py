"""The commands that make a model's folder: `lace convert`, `export`, `train` and `publish`."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from ..atomic import atomic_folder
from ..utils import needs_extra
from .flags import Action, add_codec_options, codec_options


def convert(parser: ArgumentParser) -> Action:
    """Save a published codec as a LACE model, with the given options as its defaults."""
    parser.add_argument("source", help="a Hub id, such as kyutai/mimi, or a folder")
    parser.add_argument("folder", type=Path, help="a new folder for the model")
    add_codec_options(parser)

    def run(arguments: Namespace) -> None:
        from ..codec.modeling_lace_codec import LaceCodecModel

        with atomic_folder(arguments.folder) as folder:
            codec = LaceCodecModel.from_backbone(arguments.source)
            codec.config = config = codec.config.changed(**codec_options(arguments))
            codec.save_pretrained(folder)
        print(
            f"{arguments.folder}: {config.sampling_rate} Hz, {config.frame_rate:.4g} frames/s, "
            f"{config.num_codebooks} codebooks of {config.codebook_size}"
        )

    return run


def export(parser: ArgumentParser) -> Action:
    """Write a TTS model, or a codec's decoder, as ONNX graphs."""
    parser.add_argument("model", help="a bundled name, a folder or a Hub id")
    parser.add_argument("folder", type=Path, help="a new or empty folder for the export")
    parser.add_argument("--int8", action=BooleanOptionalAction, help="8-bit weights for a TTS model (default: on)")
    parser.add_argument("--num-quantizers", type=int, metavar="N", help="keep only a decoder's first N layers")
    parser.add_argument("--float16", action="store_true", help="store a decoder's weights in 16 bits")
    parser.add_argument("-f", "--force", action="store_true", help="replace an earlier export")

    def run(arguments: Namespace) -> None:
        from ..export.graph import check_extra
        from ..export.models import export_model
        from ..tts.loading import load_model

        check_extra()
        smaller = {"num_quantizers": arguments.num_quantizers, "float16": arguments.float16}
        export_model(load_model(arguments.model), arguments.folder, arguments.int8, arguments.force, **smaller)
        files = sorted(each for each in arguments.folder.iterdir() if each.is_file())
        megabytes = sum(each.stat().st_size for each in files) / 1e6
        print(f"{arguments.folder}: {', '.join(each.name for each in files)} ({megabytes:,.1f} MB)")

    return run


def train(parser: ArgumentParser) -> Action:
    """Train or fine-tune a codec or a TTS model. For several GPUs, run `accelerate launch -m lace_hf train`."""
    parser.add_argument("recipe", nargs="?", help="a YAML file, or a bundled recipe's name (default: list those)")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example steps=1000 data.batch_size=8")
    hint = "try a step, a validation, a save and a resume, say what the whole run will need, and keep nothing"
    parser.add_argument("--check", action="store_true", help=hint)

    def run(arguments: Namespace) -> None:
        with needs_extra("train"):
            from ..training import catalog, rehearsal, trainer

        if arguments.recipe is None:
            if arguments.check:
                raise ValueError("Name the recipe to check. `lace train` alone lists the bundled ones.")
            print(catalog.listing())
        elif arguments.check:
            rehearsal.check(catalog.read(arguments.recipe, arguments.overrides))
        else:
            recipe = catalog.read(arguments.recipe, arguments.overrides)
            trainer.train(recipe, lambda: catalog.task_of(recipe))

    return run


def publish(parser: ArgumentParser) -> Action:
    """Write a model's card, and publish both to the Hub."""
    parser.add_argument("model", help="the folder of a saved model")
    parser.add_argument("repo_id", nargs="?", help="owner/name on the Hub; a dry run of a bundled model needs none")
    parser.add_argument("--results", type=Path, nargs="+", default=[], metavar="JSON", help="from `lace evaluate`")
    parser.add_argument("--datasets", nargs="+", default=[], metavar="ID", help="Hub ids of the training data")
    parser.add_argument("--notes", type=Path, nargs="+", default=[], metavar="MD", help="Markdown to end the card with")
    parser.add_argument("--license", type=str.lower, help="as the Hub spells it (default: that of the backbone)")
    parser.add_argument("--private", action="store_true", help="make a private repository")
    parser.add_argument("--force", action="store_true", help="publish over an existing repository's files")
    parser.add_argument("--dry-run", type=Path, metavar="FOLDER", help="write the files here, and publish nothing")

    def run(arguments: Namespace) -> None:
        from .publishing import publish

        publish(arguments)

    return run
