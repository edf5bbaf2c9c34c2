"""The TTS model of the paper's section III-E."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel, Cache, DynamicCache
from transformers.utils import can_return_tuple

from ..codec.modeling_lace_codec import LaceCodecModel
from ..codec.tokens import check_tokens, union_align
from .configuration_lace_tts import LaceTTSConfig
from .decoders import Keywords, max_positions
from .generation_lace_tts import LaceGenerationMixin
from .heads import CodeTables, TiedCodes, add_repeat_logits
from .pretrained import LaceTTSPreTrainedModel
from .reference import ReferenceAttention, at_level, warn_of_other_voices
from .request import Request
from .sampling import generation_config_for
from .sequences import (
    Decoded,
    LaceTTSOutput,
    Logits,
    Prompt,
    Reference,
    SpeechInputs,
    apply_delay,
    positions_of,
    stable_order,
    take_rows,
)
from .step import Limits
from .stepper import Stepper, TorchStepper
from .tracker import PhonemeTracker, checked_transitions, with_silences

IGNORED = -100
_PRIOR_LOSS_WEIGHT = 2.0


class LaceTTSForCausalLM(LaceGenerationMixin, LaceTTSPreTrainedModel):  # type: ignore[misc]
    """A decoder that reads a reference utterance's tokens and phonemes, and goes on with codes and durations.

    It holds its codec, frozen. The sequence is: a separator token, the reference, another separator, the phonemes, and
    the speech in the delay pattern. The reference is never predicted, so it is not delayed.

    The default config gives the paper's model. Small models may have `TiedCodes`, a `hold_head` for repeated codes,
    and a `tracker`. With a tracker, the text and the reference leave the sequence and condition each step instead.
    """

    def __init__(self, config: LaceTTSConfig) -> None:
        config.check()
        super().__init__(config)
        options = config.codec_config.options()
        width = config.hidden_size
        self.num_layers = options.num_quantizers
        self.max_duration = options.max_duration
        # After a layer's codes come two more inputs: its end token, and one for the steps before it starts.
        self.end_token = config.codec_config.codebook_size
        # The codec is frozen so that its tokens never change, and another attention would round them otherwise.
        config.codec_config._attn_implementation = None
        self.codec = LaceCodecModel(config.codec_config)
        self.codec.belongs_to_tts = True
        self.add_model_tags(config.codec_config.credit_tags())
        self.decoder = AutoModel.from_config(config.decoder_config, dtype=torch.get_default_dtype())
        self._keywords = Keywords.of(self.decoder)
        # Saved weights depend on these modules' names, and saved optimizer states on their order.
        sizes = (self.num_layers, config.codec_config.codebook_size, width)
        dim = self.codec.codebooks[0].dim
        self.codes: Any = TiedCodes(*sizes, dim) if config.tie_codewords else CodeTables(*sizes)
        self.embed_marks = nn.Embedding(2, width)  # The separator tokens.
        self.embed_durations = nn.Embedding(self.max_duration + 1, width)
        self.duration_head = nn.Linear(width, self.max_duration)
        self.hold_head = nn.Linear(width, self.num_layers) if config.hold_token else None
        self.tracker = PhonemeTracker(width, self.max_duration) if config.track_phonemes else None
        self.reference_attention = ReferenceAttention(width, dim) if config.attend_to_reference else None
        if config.bundled_codec:
            self._keys_to_ignore_on_load_missing = {r"^codec\."}
        self.generation_config = generation_config_for()
        self.post_init()
        # FSDP shards these between calls of their `forward`, which the codec's layers do not all go through.
        self._no_split_modules = self.decoder._no_split_modules
        self.train()

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        reference_values: torch.Tensor | None = None,
        reference_mask: torch.Tensor | None = None,
        reference_codes: torch.Tensor | None = None,
        reference_durations: torch.Tensor | None = None,
        audio_codes: torch.Tensor | None = None,
        durations: torch.Tensor | None = None,
        phoneme_moves: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        *,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        past_key_values: Cache | None = None,
        cache: Cache | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
    ) -> LaceTTSOutput:
        """Predict each step of some speech from the steps before it.

        Args:
            input_ids, attention_mask: `(batch, phonemes)`.
            reference_values, reference_mask: The voice as audio, `(batch, 1, samples)` and `(batch, samples)`.
            reference_codes, reference_durations: Or as aligned tokens. An item whose durations are all 0 has none.
            audio_codes, durations: The speech as aligned tokens, `(batch, layers, segments)`. Without them, the
                logits are those of the first step.
            phoneme_moves: With `track_phonemes`, `(batch, segments)`: how many symbols each segment moves on.
            labels: For the loss: `audio_codes` again, with -100 for any code that is to add none. Where that is the
                first layer's, its duration adds none either. They may be `(batch, segments * layers)`, segment by
                segment, which is a shape that `Trainer` can gather.
            inputs_embeds: `(batch, phonemes, hidden)`, in place of `input_ids`.
            use_cache, past_key_values, cache: Return a cache, or take one under either name. With a cache, pass the
                same inputs and longer speech, and get the logits of the new steps alone.
            output_hidden_states, output_attentions: Return the decoder's. The default is the config's.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        text: Any = input_ids if inputs_embeds is None else inputs_embeds
        reference = self.reference_tokens(reference_values, reference_mask, reference_codes, reference_durations)
        has_text = torch.rand(len(text)) >= self.config.text_dropout if self.training else None
        prompt = self.embed_prompt(text, attention_mask, reference, has_text)
        transitions = prompt.mask.new_zeros(len(text), 0)
        if audio_codes is None and durations is None and labels is None:
            durations = prompt.mask.new_zeros(len(text), 0)
            codes = durations[:, None].expand(-1, self.num_layers, -1)
            segments = 0
        else:
            check_tokens(audio_codes, durations)  # type: ignore[arg-type]
            codes, durations = self._checked_tokens(audio_codes, durations)
            if self.tracker is not None:
                transitions = checked_transitions(phoneme_moves, durations)
            labels = _checked_labels(labels, codes)
            segments = durations.shape[1]
            codes, durations = self._delayed(codes, durations)

        conditioning = None if self.tracker is None else self.tracker(prompt.phoneme_states, durations, transitions)
        # The first step follows no segment, so the inputs are the speech shifted by one.
        steps = SpeechInputs(F.pad(codes, (1, 0), value=self.end_token + 1), F.pad(durations, (1, 0)), conditioning)
        cache = cache if past_key_values is None else past_key_values
        if cache is None and use_cache:
            cache = DynamicCache(config=self.decoder.config)
        cached = 0 if cache is None else cache.get_seq_length()
        if cached and (labels is not None or not 0 < cached - prompt.mask.shape[1] <= segments):
            raise ValueError("With a cache, pass the same prompt, speech that has grown longer, and no labels.")
        wanted = self._wanted_outputs(output_hidden_states, output_attentions)
        decoded = self._teacher_force(prompt, steps, cache, wanted)
        tail = durations.shape[1] - segments
        if cache is not None and tail:
            cache.crop(-tail)  # These steps took the speech for ended, and it may yet go on.
        logits = decoded.logits
        losses = {} if labels is None else _losses(logits, labels, durations, transitions, self.config)
        if labels is not None and conditioning is not None and self.reference_attention is not None:
            latents = prompt.codewords.latents(labels.clamp(min=0))
            is_real = (labels != IGNORED).all(1) & (durations[:, :segments] > 0)
            losses["prior_loss"] = self.reference_attention.prior_loss(conditioning, latents, is_real)
            losses["loss"] = losses["loss"] + _PRIOR_LOSS_WEIGHT * losses["prior_loss"]
        return LaceTTSOutput(
            logits=logits.codes,
            duration_logits=logits.durations,
            move_logits=logits.transitions,
            past_key_values=cache,
            hidden_states=decoded.hidden_states,
            attentions=decoded.attentions,
            **losses,
        )

    def _teacher_force(
        self, prompt: Prompt, steps: SpeechInputs, cache: Cache | None, wanted: dict[str, bool]
    ) -> Decoded:
        """`predict_steps` on all the positions that are not yet in the cache."""
        mask = F.pad(prompt.mask, (0, steps.durations.shape[1]), value=1)
        limit = max_positions(self.decoder.config)
        if limit and mask.shape[1] > limit:
            raise ValueError(f"These inputs take {mask.shape[1]:,} positions, and the decoder has {limit:,}.")
        cached = 0 if cache is None else cache.get_seq_length()
        if cached:
            done = cached - prompt.mask.shape[1]
            conditioning = None if steps.conditioning is None else steps.conditioning[:, done:]
            steps = SpeechInputs(steps.codes, steps.durations[:, done:], conditioning)
            prompt = prompt._replace(embeddings=prompt.embeddings[:, :0])
        return self.predict_steps(prompt, steps, mask, positions_of(mask)[:, cached:], cache, **wanted)

    def _wanted_outputs(self, hidden_states: bool | None, attentions: bool | None) -> dict[str, bool]:
        given = {"output_hidden_states": hidden_states, "output_attentions": attentions}
        wanted = {name: getattr(self.config, name) if value is None else value for name, value in given.items()}
        if wanted["output_attentions"] and self.decoder.config._attn_implementation != "eager":
            raise ValueError('Only eager attention gives its weights. Call model.set_attn_implementation("eager").')
        return wanted

    def reference_tokens(
        self,
        values: torch.Tensor | None,
        mask: torch.Tensor | None,
        codes: torch.Tensor | None = None,
        durations: torch.Tensor | None = None,
    ) -> Reference:
        """The reference as tokens, however `forward` was given it."""
        if values is not None:
            if codes is not None or durations is not None:
                raise ValueError("Give the reference as audio or as tokens, not both.")
            if self.has_two_voices:
                warn_of_other_voices(values, mask, self.config.codec_config.sampling_rate)
            if self.config.reference_level is not None:
                values = at_level(values, mask, self.config.reference_level)
            tokens = union_align(self.codec.encode(values, mask))
            codes = tokens.audio_codes
            durations = tokens.durations
        return None if codes is None and durations is None else self._checked_tokens(codes, durations)

    def embed_prompt(
        self,
        text: torch.Tensor,
        attention_mask: torch.Tensor | None,
        reference: Reference,
        has_text: torch.Tensor | None = None,
        codewords: Any = None,
    ) -> Prompt:
        """The text and the voice, as the steps need them.

        `text` is `(batch, phonemes)` ids, or their embeddings. Where `(batch,)` `has_text` is False, it is blank.
        Passing the `codewords` of an earlier prompt saves making them again.
        """
        embed = self.get_input_embeddings()
        ones = torch.ones(len(text), 1, dtype=torch.long, device=self.device)
        zeros = torch.zeros_like(ones)
        text_mask = ones.expand(text.shape[:2]) if attention_mask is None else attention_mask.to(ones)
        longest = text.shape[1] if attention_mask is None else int(text_mask.sum(-1).max())
        if longest > self.config.max_phonemes:
            raise ValueError(
                f"The text has {longest:,} phoneme symbols, and the model takes {self.config.max_phonemes}. "
                "Split it into sentences, as `generate` does."
            )
        if reference is not None and len(reference[0]) != len(text):
            raise ValueError(f"There are {len(reference[0])} references for {len(text)} texts.")
        if codewords is None:
            codewords = self.codes.prepare(self.codec.codebooks[: self.num_layers])
        phonemes = (text if text.is_floating_point() else embed(text.to(ones))).to(self.device)
        is_shown = ones[..., None] if has_text is None else has_text.to(ones)[:, None, None]

        voice_separator = self.embed_marks(zeros)
        text_separator = self.embed_marks(ones)
        voice = voice_separator[:, :0]
        voice_mask = ones[:, :0]
        if reference is not None and reference[1].shape[1]:
            codes, durations = reference
            voice_mask = durations.sign()
            if self.reference_attention is None:
                voice = self.codes.embed(codes, codewords)[0] + self.embed_durations(durations)
            else:
                voice_mask = voice_mask * is_shown[..., 0]
                latents = codewords.latents(codes)
                voice = self.reference_attention.encode(latents, self.embed_durations(durations), voice_mask)

        if self.tracker is None:
            embeddings = torch.cat([voice_separator, voice, text_separator, phonemes * is_shown], 1)
            mask = torch.cat([ones, voice_mask, ones, text_mask], 1)
            # The paper's decoder only masks padding. Others may have a window or a recurrence that would count it.
            if self.decoder.config.model_type != "gpt_neox":
                order = stable_order(mask)
                embeddings = take_rows(embeddings, order)
                mask = mask.gather(1, order)
            return Prompt(embeddings, mask, codewords)
        states, state_mask = with_silences(phonemes, text_mask, silence=embed(zeros).to(self.device))
        # With no text in the sequence, its separator is free to stand for "no reference".
        mean_voice = self.tracker.encode_voice(voice, voice_mask, default=text_separator)
        states = self.tracker.encode_text(states * is_shown, state_mask) + mean_voice
        if self.reference_attention is not None:
            states = self.reference_attention(states, voice, voice_mask)
        return Prompt(voice_separator, ones, codewords, states)

    def generation_prompt(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, reference: Reference, is_guided: bool
    ) -> Prompt:
        """`embed_prompt`. For guidance, the items are followed by the same items with blank texts."""
        prompt = self.embed_prompt(input_ids, attention_mask, reference)
        if not is_guided:
            return prompt
        has_text = torch.zeros(len(input_ids), dtype=torch.bool)
        blank = self.embed_prompt(input_ids, attention_mask, reference, has_text, prompt.codewords)
        states = None
        if prompt.phoneme_states is not None and blank.phoneme_states is not None:
            states = torch.cat([prompt.phoneme_states, blank.phoneme_states])
        embeddings = torch.cat([prompt.embeddings, blank.embeddings])
        return Prompt(embeddings, torch.cat([prompt.mask, blank.mask]), prompt.codewords, states)

    def stepper(self, request: Request, prompt: Prompt, limits: Limits) -> Stepper:
        """What takes the steps of generation after this prompt."""
        return TorchStepper(self, request, prompt, limits)

    def predict_steps(
        self,
        prompt: Prompt,
        steps: SpeechInputs,
        mask: torch.Tensor | None,
        positions: torch.Tensor,
        cache: Cache | None = None,
        **wanted: bool,
    ) -> Decoded:
        """Run the decoder over the prompt's embeddings and then `steps`, for the steps' logits. It compiles whole.

        `positions` are those of these inputs, and `mask` also covers any that are in the `cache`.
        """
        count = steps.durations.shape[1]
        codes, sums = self.codes.embed(steps.codes, prompt.codewords, only_last=count == 1)
        speech = codes[:, -count:] + self.embed_durations(steps.durations)
        if steps.conditioning is not None:
            speech = speech + steps.conditioning
        inputs = torch.cat([prompt.embeddings, speech], 1)
        keywords: dict[str, Any] = {self._keywords.cache: cache, **wanted}
        if self._keywords.has_positions:
            keywords["position_ids"] = positions
        output = self.decoder(
            inputs_embeds=inputs, attention_mask=mask, use_cache=cache is not None, return_dict=True, **keywords
        )
        hidden = output.last_hidden_state[:, -count:].to(inputs.device)

        code_logits = self.codes.predict(hidden, sums, prompt.codewords)
        if self.hold_head is not None:
            code_logits = add_repeat_logits(code_logits, self.hold_head(hidden), steps.codes)
        transition_logits = None if self.tracker is None else self.tracker.predict(hidden)
        logits = Logits(code_logits, self.duration_head(hidden), transition_logits)
        return Decoded(logits, output.get("hidden_states"), output.get("attentions"))

    def _delayed(self, codes: torch.Tensor, durations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The codes in the delay pattern, and the durations padded to as many steps."""
        # The last layer's last code is predicted after this many more inputs. A single layer needs one for its end.
        tail = max(self.num_layers - 2, 0)
        delayed = apply_delay(codes, (durations > 0).sum(-1), before=self.end_token + 1, after=self.end_token)
        return delayed[..., : durations.shape[1] + tail], F.pad(durations, (0, tail))

    def _checked_tokens(
        self, codes: torch.Tensor | None, durations: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Aligned tokens on the model's device, with one `(batch, segments)` row of durations for all layers."""
        if codes is None or durations is None or codes.shape != durations.shape or codes.ndim != 3:
            raise ValueError("Codes and durations come together, both as (batch, layers, segments).")
        if codes.shape[1] != self.num_layers:
            raise ValueError(f"The tokens have {codes.shape[1]} layers, but this model has {self.num_layers}.")
        if (durations != durations[:, :1]).any():
            raise ValueError("The layers' durations differ. Align the tokens with lace_hf.union_align.")
        codes = codes.masked_fill(durations == 0, 0).to(self.device)
        durations = durations[:, 0].to(self.device)
        if ((codes < 0) | (codes >= self.end_token)).any() or ((durations < 0) | (durations > self.max_duration)).any():
            raise ValueError(f"Codes must be from 0 to {self.end_token - 1}, and durations up to {self.max_duration}.")
        return codes.long(), durations.long()


def _checked_labels(labels: torch.Tensor | None, codes: torch.Tensor) -> torch.Tensor | None:
    """The `labels` of `forward`, with the shape and the device of the `(batch, layers, segments)` codes."""
    if labels is None:
        return None
    if labels.shape == codes.mT.flatten(1).shape:
        labels = labels.view(codes.mT.shape).mT
    if labels.shape != codes.shape:
        raise ValueError(f"labels must have the shape of audio_codes, {tuple(codes.shape)}, not {tuple(labels.shape)}.")
    return labels.to(codes)


def _losses(
    logits: Logits, labels: torch.Tensor, durations: torch.Tensor, transitions: torch.Tensor, config: LaceTTSConfig
) -> dict[str, torch.Tensor]:
    """The loss and its terms, by their names in `LaceTTSOutput`.

    Args:
        labels: `(batch, layers, segments)` codes, or `IGNORED`.
        durations: `(batch, segments)`, which may have more padding.
        transitions: `(batch, segments)`. They count only with `track_phonemes`.
    """
    first_labels = F.pad(labels[:, 0], (0, durations.shape[1] - labels.shape[-1]))
    labelled = ((durations > 0) & (first_labels != IGNORED)).nonzero(as_tuple=True)
    code_loss = _code_loss(logits.codes, labels, (durations > 0).sum(-1), config.layer_loss_decay)
    duration_loss = _focal_loss(logits.durations[labelled], durations[labelled] - 1, config.focal_gamma)
    loss = code_loss + config.duration_loss_weight * duration_loss
    terms = {"loss": loss, "code_loss": code_loss, "duration_loss": duration_loss}
    if logits.transitions is not None:
        move_loss = _focal_loss(logits.transitions[*labelled, durations[labelled] - 1], transitions[labelled], gamma=0)
        terms |= {"loss": loss + move_loss, "move_loss": move_loss}
    return terms


def _code_loss(logits: torch.Tensor, labels: torch.Tensor, lengths: torch.Tensor, layer_decay: float) -> torch.Tensor:
    """The mean cross-entropy of `(batch, layers, segments)` labels, and of the end token after `(batch,)` `lengths`."""
    targets = apply_delay(labels, lengths, IGNORED, IGNORED)[..., : logits.shape[1]].transpose(0, 1)
    targets[0, torch.arange(len(lengths)), lengths] = logits.shape[-1] - 1
    # Tied heads lay their logits out layer by layer, so this order spares them a copy.
    by_layer = logits.permute(2, 0, 1, 3).flatten(0, 2).float()
    losses = F.cross_entropy(by_layer, targets.flatten(), ignore_index=IGNORED, reduction="none").view(targets.shape)
    layer_weights = layer_decay ** torch.arange(len(targets), device=logits.device)
    weights = layer_weights[:, None, None] * (targets != IGNORED)
    return (weights * losses).sum() / weights.sum()


def _focal_loss(logits: torch.Tensor, targets: torch.Tensor, gamma: float) -> torch.Tensor:
    """The mean over `(n, choices)` logits and `(n,)` targets, or 0 of none. A `gamma` of 0 is the cross-entropy."""
    cross_entropy = F.cross_entropy(logits.float(), targets, reduction="none")
    # The floor keeps the gradient finite for an exponent under 1.
    miss_probability = (-torch.expm1(-cross_entropy)).clamp(min=1e-12)
    return (miss_probability**gamma * cross_entropy).sum() / max(len(targets), 1)
