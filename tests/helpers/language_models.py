"""A tiny text tokenizer, and tiny causal language models with random weights."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


def byte_tokenizer(bos="<s>", eos="</s>"):
    """One token for each byte. Like Llama's, it opens a text with `bos` and has no padding token."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if bos:
        tokenizer.add_special_tokens([bos])
        tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, len(letters))])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=bos, eos_token=eos)


def chat_tokenizer():
    """With a template in the manner of SmolLM2's, whose turns do not end with the tokenizer's own end."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
    return tokenizer


def tiny_lm(kind="llama", **fields):
    """A model for `byte_tokenizer`."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 128}
    sizes = {"hidden_size": 32, "num_hidden_layers": 1} if kind == "mamba" else sizes
    sizes |= {} if kind == "gpt2" else {"intermediate_size": 64, "num_key_value_heads": 2}
    tokens = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 257}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | tokens | fields)).eval()
