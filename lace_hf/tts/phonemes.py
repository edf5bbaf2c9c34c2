"""Text to IPA with espeak-ng, which loads once per process and only when it is first needed."""

import functools
import logging
import os
import re
import threading
import unicodedata
from typing import Any

from ..extras import needs_extra

_LIBRARY_VARIABLE = "PHONEMIZER_ESPEAK_LIBRARY"
# espeak-ng keeps its state in globals, so threads take turns.
_LOCK = threading.Lock()
# The marks that pass through to the model, as they shape the speech. espeak-ng reads or skips any others.
PUNCTUATION = ';:,.!?—…"()¡¿'
_SAME_MARKS = str.maketrans("“”„«»‘’[]{}…\0", '"""""\'\'()(). ')  # noqa: RUF001 (the curly marks are the point)
# A dash is typed in many ways and is rare in transcripts, while every model has learned the pause of a comma.
_DASH = re.compile(r" ?(?:—|--+) ?| [-\u2013] ")
# espeak-ng reads "$3.50" as "dollar three point five zero".
_PRICE = re.compile(r"([$£€])(\d+(?:,\d{3})*)(?:((?:\.\d+)? (?:thousand|[mb]illion|trillion))|\.(\d\d)|(\.\d+))?\b")
_CURRENCIES = {"$": "dollar", "£": "pound", "€": "euro"}


def phonemize(text: str, language: str) -> str:
    """The IPA of `text`, with stress marks and punctuation. Text with nothing to say gives no letters."""
    line = _DASH.sub(", ", " ".join(unicodedata.normalize("NFC", text).translate(_SAME_MARKS).split()))
    if language.startswith("en"):
        line = _PRICE.sub(_spoken_price, line)
    if not line.strip(PUNCTUATION + " "):
        return line
    with _LOCK:
        return " ".join(" ".join(_backend(language).phonemize([line], strip=True)).split())


def _spoken_price(price: re.Match[str]) -> str:
    sign, whole, scale, cents, fraction = price.groups("")
    amount = whole + scale + fraction
    return f"{amount} {_CURRENCIES[sign]}{'' if amount == '1' else 's'} {cents.lstrip('0')}".rstrip()


@functools.cache
def _backend(language: str) -> Any:
    """Each new backend loads another copy of the library, and none is ever freed."""
    with needs_extra("tts"):
        from phonemizer.backend import EspeakBackend
        from phonemizer.backend.espeak.wrapper import EspeakWrapper

        if _LIBRARY_VARIABLE not in os.environ:
            import espeakng_loader

            EspeakWrapper.set_library(espeakng_loader.get_library_path())
            EspeakWrapper.set_data_path(espeakng_loader.get_data_path())
    try:
        # The backend reports any failure to load as "not installed". The wrapper gives the cause.
        EspeakWrapper()
    except (RuntimeError, OSError) as error:
        raise OSError(
            f"espeak-ng did not load: {error}. Set {_LIBRARY_VARIABLE} to its library, or unset it."
        ) from error
    if not EspeakBackend.is_supported_language(language):
        raise ValueError(f"espeak-ng has no language {language!r}.")
    # Its warnings say that words and their phonemes differ in number, as they do for any numeral.
    quiet = logging.Logger("phonemizer", logging.ERROR)
    return EspeakBackend(language, PUNCTUATION, True, with_stress=True, language_switch="remove-flags", logger=quiet)
