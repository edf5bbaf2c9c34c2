"""Lets transformers' Auto classes load this folder with the installed lace-hf package."""

try:
    from lace_hf import LaceFeatureExtractor, LacePhonemeTokenizer, LaceTTSConfig, LaceTTSForCausalLM, LaceTTSProcessor
except ModuleNotFoundError as error:
    raise ImportError(
        "This model needs the lace-hf package, which is not on PyPI. "
        "Install it with `pip install .` in a clone of its repository, or with `pip install git+URL`."
    ) from error
