"""English abbreviations, Roman numerals and capitals. espeak-ng would guess at those that are left to it."""

import re

from .rules import PHRASE_END, Match, Rule, any_of, cardinal, follows, letters, ordinal, precedes, table

_ANYWHERE = table(
    """vs versus, e.g for example, i.e that is, E.g For example, etc et cetera, approx approximately, Jr junior,
    Mr Mister, Blvd Boulevard, Hwy Highway, Ltd Limited, Dept Department, dept department, Ph.D PhD"""
)
_BEFORE_A_NAME = table(
    """Dr Doctor, Drs Doctors, St Saint, Ms Miz, Mt Mount, Ft Fort, Prof Professor, Gen General, Col Colonel, Maj Major,
    Capt Captain, Lt Lieutenant, Sgt Sergeant, Gov Governor, Sen Senator, Rev Reverend"""
)
_TITLES_WITHOUT_A_STOP = ("Dr", "St", "Ms", "Mt", "Prof", "Capt", "Lt", "Sgt")
_AFTER_A_NAME = table(
    """Dr Drive, St Street, Ave Avenue, Rd Road, Ln Lane, Ct Court, Sr senior, Inc Incorporated, Corp Corporation,
    Esq Esquire"""
)
_BEFORE_A_NUMBER = table(
    """Fig Figure, Figs Figures, Eq Equation, Vol Volume, vol volume, p page, pp pages, Apt Apartment, Ste Suite,
    ext extension, Ext Extension, Nos numbers"""
)
# After an abbreviation, these begin a sentence and are no name.
_OPENERS = r"(?:An?|I|S?[Hh]e|It|We|You|Th(?:e|ey|is|at|ere|en|ese|eir)|His|Her|My|Our|But|And|In|On|At|If)\b(?!\.)"
_NAME = rf"(?!{_OPENERS})[A-Z]"
_STOP = rf"(?:\.(?! {_OPENERS}))?"
_ROMAN = r"(?=[IVXLC])C{0,3}(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXLC])\b"
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100}
_COUNTED = "act|article|book|bowl|canto|chapter|class|episode|level|part|phase|scene|section|stage|table|type|volume"
_RULERS = "Charles|Edward|Elizabeth|Francis|George|Henry|James|Louis|Napoleon|Peter|Philip|Richard|William"
_COMMON = "THE|AN?|AND|OR|TO|OF|IN|ON|IS|ARE|WAS|BE|DO|NOT|NO|WHY|WHAT|HOW|YOU|WE|MY|THIS|THAT|FOR|WITH|NOW|HELP|GET"


def _value(roman: str) -> str:
    values = [_ROMAN_VALUES[letter] for letter in roman.upper()]
    return str(sum(-each if each < after else each for each, after in zip(values, [*values[1:], 0], strict=True)))


def _roman(match: Match) -> str | None:
    roman = match[0]
    if follows(match, "(?-i:World War|Chapter|Volume)") and roman not in ("L", "C"):
        return cardinal(_value(roman))
    # The pronoun, an initial, a grade.
    if roman in ("L", "C") or (roman == "I" and precedes(match, r" \w|'[^s]")):
        return None
    if follows(match, _COUNTED) and (len(roman) > 1 or follows(match, r"(?-i:[A-Z]\w+)")):
        return cardinal(_value(roman))
    if follows(match, rf"{_RULERS}|(?:King|Queen|Pope|Emperor|Tsar)(?-i: [A-Z]\w+){{1,2}}"):
        is_initial = len(roman) == 1 and precedes(match, rf"\. {_NAME}")
        return None if is_initial else f"the {ordinal(_value(roman))}"
    return _lone_roman(match)


def _lone_roman(match: Match) -> str | None:
    """espeak-ng would say "Roman four" for an IV drip. Those that are also letters or words are spelled."""
    roman = match[0].upper()
    if len(roman) == 1 or not re.fullmatch(r"(?:XL|L)?[IVX]+", roman):
        return None
    is_label = precedes(match, r"\)") and match[0].islower()
    is_letters = roman in ("IV", "VI", "XI", "XX", "XXX", "LI", "LV", "LX", "LIV", "LIX") and not is_label
    return letters(roman) if is_letters else cardinal(_value(roman))


def _title_or_street(match: Match) -> str | None:
    """Dr. and St. are titles before a name, and streets after one. Between two, only a house number decides."""
    word = match[1]
    is_after = follows(match, rf"(?-i:{_NAME}\w*\.?|\d+(?:st|nd|rd|th))")
    # Gen Z, Col A and Rev B are no people.
    is_before = word in _BEFORE_A_NAME and precedes(match, rf" {_NAME}[\w'.]")
    is_address = follows(match, r"(?-i:(?!(?:19|20)\d\d )\d+(?: [A-Z]\w*\.?){1,3}|\d+(?:st|nd|rd|th))")
    if word in _AFTER_A_NAME and (is_address or (not is_before and (is_after or follows(match, r"(?-i:[A-Z])\w+,")))):
        return _AFTER_A_NAME[word]
    # A sentence's first word, a weekday and another title have capitals without being names.
    if is_before and (not is_after or follows(match, rf"^\w+|\w+day|{any_of(_BEFORE_A_NAME)}\.?")):
        return _BEFORE_A_NAME[word] if match[0][-1] == "." or word in _TITLES_WITHOUT_A_STOP else None
    return letters(word) if word in ("St", "Dr") else None


def _number_or_no(match: Match) -> str | None:
    """In "I said no. 5 people left", it is the word."""
    is_label = follows(match, "the|serial|item|order|room|model|part|case|invoice|ticket|page|ranked")
    return "number " if is_label or (match[0][0] == "N" and precedes(match, rf"\d+(?:{PHRASE_END}| [A-Z])")) else None


def _unshouted(match: Match) -> str | None:
    """espeak-ng spells out capitals such as US and IT. In lower case, it still spells what it cannot pronounce."""
    is_whole = match[0].count(" ") > 1 and len(match[0]) >= len(match.string) - 2
    if not (is_whole or re.search(rf"\b(?:{_COMMON})\b", match[0])) or not re.search(r"\w\w \w|\w \w\w", match[0]):
        return None
    return re.sub(r"\b(THE) US\b|\b[B-Z]\b|([A-Z']+)", lambda word: word[0].lower() if word[2] else word[0], match[0])


ROMAN: list[Rule] = [
    (rf"(?<![\w&/])(?<![A-Z]\.){_ROMAN}(?![&/]|-[a-z])", _roman),
    (rf"\b(?=[ivxl]{{2}}){_ROMAN.lower()}|\b(?=[IVXL]{{2}}){_ROMAN}", _lone_roman),
]
ABBREVIATIONS: list[Rule] = [
    (r"(?<!\d )\b[A-Z][A-Z']*(?:[,:;]? [A-Z][A-Z']*\b)+", _unshouted),
    (rf"\b(and|&) Co\b{_STOP}", r"\1 Company"),
    (r"\b[Nn]o\. ?(?=\d)", _number_or_no),
    (r"(?<![\w#])#(?=\d{1,5}\b)|№ ?", "number "),
    (rf"\b({any_of(_ANYWHERE)})\b(?:(?<=vs|\.[ge]|Mr)\.|{_STOP})", lambda match: _ANYWHERE[match[1]]),
    (rf"\b({any_of(_BEFORE_A_NAME | _AFTER_A_NAME)})\b{_STOP}", _title_or_street),
    (rf"(?<![\w.])(?!(?<=\d )[pv])({any_of(_BEFORE_A_NUMBER)})\. ?(?=\d)", lambda match: _BEFORE_A_NUMBER[match[1]]),
]
# Marks pass espeak-ng by and become pauses, so those that are no pause have to go.
FULL_STOPS: list[Rule] = [
    (rf"(?<![\w.])[A-Za-z](?:\.[A-Za-z])+\b{_STOP}", lambda match: letters(match[0])),
    (rf"\b([A-Z]|Mrs|Messrs|Dr|Rep|et al|[Cc]f|v)\.(?=,| (?!{_OPENERS})[\w(])", r"\1"),
    (r"(?<=[A-Za-z])\.(?=[a-z]{2})", " dot "),
]
