"""Text to IPA with espeak-ng, which loads once per process and only when it is first needed."""

import functools
import logging
import os
import re
import threading
from typing import Any

from ...utils import needs_extra

_LIBRARY_VARIABLE = "PHONEMIZER_ESPEAK_LIBRARY"
# espeak-ng keeps its state in globals, so threads take turns.
_LOCK = threading.Lock()
# The marks that pass through to the model, as they shape the speech. espeak-ng reads or skips any others.
PUNCTUATION = ';:,.!?—…"()¡¿'
# espeak-ng takes any lone A for the article, unless a hyphen follows. An article that this finds is merely stressed.
_LETTER_A = re.compile(
    r"(?<=\w )A(?= )"
    r"|\b[Aa](?= (?:[B-Z]|and|or|is|plus|minus|times|equals|divided|squared|dot|slash|underscore)\b(?!-))"
)


def phonemize(line: str, language: str) -> str:
    """The IPA of a normalized line, with stress marks and punctuation. A line with nothing to say gives no letters."""
    if not line.strip(PUNCTUATION + " "):
        return line
    if language.startswith("en"):
        line = _LETTER_A.sub("A-", line)
    with _LOCK:
        return " ".join(" ".join(_backend(language).phonemize([line], strip=True)).split())


@functools.cache
def _backend(language: str) -> Any:
    """Each new backend loads another copy of the library, and none is ever freed."""
    with needs_extra("tts"):
        from phonemizer.backend.espeak.wrapper import EspeakWrapper

        # phonemizer has one choice of library for the whole process, and no public way to read it.
        library = EspeakWrapper._ESPEAK_LIBRARY
        data = EspeakWrapper._ESPEAK_DATA_PATH
        if _LIBRARY_VARIABLE not in os.environ:
            import espeakng_loader

            EspeakWrapper.set_library(espeakng_loader.get_library_path())
            EspeakWrapper.set_data_path(espeakng_loader.get_data_path())
    try:
        return _load_backend(language)
    finally:
        EspeakWrapper.set_library(library)
        EspeakWrapper.set_data_path(data)


def _load_backend(language: str) -> Any:
    from phonemizer.backend import EspeakBackend
    from phonemizer.backend.espeak.wrapper import EspeakWrapper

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
