"""What one call of `generate` or `speak` asks for, merged from the saved generation config and the call's keywords."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import CompileConfig, GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from ..utils import check_names
from .sampling import SAMPLING_FIELDS, Sampling

_REQUEST_FIELDS = (
    "num_return_sequences",
    "max_length",
    "cache_implementation",
    "compile_config",
    "output_scores",
    "output_logits",
)
# `pipeline` passes the first two to any model. The output here is always a mapping, and padding has no id.
_WITHOUT_EFFECT = ("return_dict_in_generate", "pad_token_id", "use_cache")
_ONLY_IN_FORWARD = ("output_attentions", "output_hidden_states")
# These would change the result in transformers' own loop, unless they have this value. To ignore them would mislead.
_UNSUPPORTED = {
    **dict.fromkeys(["num_beams", "repetition_penalty", "typical_p"], 1),
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["min_p", "max_time", "suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings"]),
}


@dataclass(frozen=True)
class Request:
    """All that stays the same through one call. `generate` describes the fields, and `generator` has its seed."""

    sampling: Sampling
    num_return_sequences: int = 1
    max_length: int | None = None
    output_scores: bool = False
    output_logits: bool = False
    cache_implementation: str = "dynamic"
    compile_config: CompileConfig | None = None
    generator: torch.Generator | None = None
    logits_processor: Any = ()
    stopping_criteria: Any = ()

    def __post_init__(self) -> None:
        check_names([self.cache_implementation], ["dynamic", "static"], "cache_implementation")
        if self.num_return_sequences < 1 or (self.num_return_sequences > 1 and not self.sampling.do_sample):
            raise ValueError("num_return_sequences must be at least 1, and more than 1 needs do_sample=True.")

    def max_segments(self, symbols: int) -> int:
        """The limit that `max_length` or `max_new_tokens` sets, for `input_ids` of this length."""
        if self.max_length is None:
            return self.sampling.max_new_tokens
        if self.max_length <= symbols:
            raise ValueError(
                f"max_length={self.max_length} leaves no room after the text's {symbols} symbols. "
                "Raise it, or set max_new_tokens."
            )
        return self.max_length - symbols


def make_request(
    model: PreTrainedModel,
    keywords: dict[str, Any],
    seed: int | None,
    generation_config: GenerationConfig | None = None,
    logits_processor: LogitsProcessorList | None = None,
    stopping_criteria: StoppingCriteriaList | None = None,
) -> Request:
    """The request for these arguments of `generate`. Raises a `ValueError` unless the model can serve it."""
    request = merge_settings(model.generation_config, generation_config, keywords)
    if model.training:
        raise ValueError("The model is in training mode, where dropout would spoil the speech. Call model.eval().")
    if request.sampling.is_guided and not model.config.text_dropout:
        raise ValueError("guidance_scale needs a model that was trained with text_dropout. This one was not.")
    return replace(
        request,
        generator=None if seed is None else torch.Generator(model.device).manual_seed(seed),
        logits_processor=LogitsProcessorList(logits_processor or []),
        stopping_criteria=StoppingCriteriaList(stopping_criteria or []),
    )


def merge_settings(saved: GenerationConfig, passed: GenerationConfig | None, keywords: dict[str, Any]) -> Request:
    """The keywords override the passed config, which overrides the saved one. A value of None sets nothing."""
    keywords = {name: value for name, value in keywords.items() if name not in _WITHOUT_EFFECT}
    merged: dict[str, Any] = {}
    for settings in (vars(saved), vars(passed) if passed else {}, keywords):
        merged |= {name: value for name, value in settings.items() if value is not None}
        # As in transformers, `max_new_tokens` wins where both limits are set together.
        if settings.get("max_new_tokens") is not None:
            merged["max_length"] = None

    for name, neutral in _UNSUPPORTED.items():
        if merged.get(name, neutral) != neutral:
            raise ValueError(f"This model has no {name}. A logits_processor or stopping_criteria may do the same.")
    for name in _ONLY_IN_FORWARD:
        if merged.get(name):
            raise ValueError(f"generate has no {name}. Pass its tokens to the model with {name}=True.")
    check_names(keywords, [*SAMPLING_FIELDS, *_REQUEST_FIELDS, *_UNSUPPORTED, *_ONLY_IN_FORWARD], "generation setting")

    sampling = Sampling(**{name: merged[name] for name in SAMPLING_FIELDS if name in merged})
    return Request(sampling, **{name: merged[name] for name in _REQUEST_FIELDS if name in merged})
