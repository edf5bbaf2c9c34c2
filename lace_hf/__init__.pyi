# The public names. Type checkers and editors read this file, and so does `lazy_loader`.

from . import backbones as backbones
from .backbones import register_backbone as register_backbone
from .codec.calibration import calibrate_threshold as calibrate_threshold
from .codec.configuration_lace_codec import LaceCodecConfig as LaceCodecConfig
from .codec.feature_extraction_lace import LaceFeatureExtractor as LaceFeatureExtractor
from .codec.flat_ids import flatten_tokens as flatten_tokens
from .codec.flat_ids import unflatten_tokens as unflatten_tokens
from .codec.functional import quantize as quantize
from .codec.loading import load_codec as load_codec
from .codec.modeling_lace_codec import LaceCodecModel as LaceCodecModel
from .codec.tokens import LaceTokens as LaceTokens
from .codec.tokens import expand_codes as expand_codes
from .codec.tokens import from_codes as from_codes
from .codec.tokens import union_align as union_align
from .data.speech import load_speech as load_speech
from .data.token_sets import tokenize_corpus as tokenize_corpus
from .files.decoder import decode_file as decode_file
from .files.description import describe_file as describe_file
from .files.encoder import encode_file as encode_file
from .hub.bundled import MINI_CODEC as MINI_CODEC
from .hub.bundled import MINI_TTS as MINI_TTS
from .hub.bundled import MINI_VOICES as MINI_VOICES
from .hub.bundled import SMALL_CODEC as SMALL_CODEC
from .hub.bundled import SMALL_TTS as SMALL_TTS
from .lm.processing_lace_lm import LaceLMProcessor as LaceLMProcessor
from .training.tts.collator import LaceTTSCollator as LaceTTSCollator
from .tts.configuration_lace_tts import LaceTTSConfig as LaceTTSConfig
from .tts.generation_lace_tts import LaceGenerationMixin as LaceGenerationMixin
from .tts.loading import load_tts as load_tts
from .tts.modeling_lace_tts import LaceTTSForCausalLM as LaceTTSForCausalLM
from .tts.processing_lace_tts import LaceTTSProcessor as LaceTTSProcessor
from .tts.sampling import PAPER_SAMPLING as PAPER_SAMPLING
from .tts.synthesis import speak as speak
from .tts.text.normalization import normalize_text as normalize_text
from .tts.tokenization_lace import LacePhonemeTokenizer as LacePhonemeTokenizer

__version__: str
