"""English dates, decades and times of day."""

import re

from .rules import PHRASE_END, Match, Rule, any_of, cardinal, follows, letters, ordinal, pair, precedes, table, year

# `calendar` would give them in the language of the machine.
MONTHS = "January|February|March|April|May|June|July|August|September|October|November|December"
_WEEK = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_WEEKDAYS = {day[:3]: day for day in _WEEK.split()} | table("Tues Tuesday, Thurs Thursday")
_SHORT_MONTH = r"(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b"
# Only with a capital, as march, may and august are other words.
_MONTH = rf"(?:(?:{MONTHS})\b|{_SHORT_MONTH}(?:\.(?= [\da-z]|,))?)"
_WEEKDAY = any_of([*_WEEKDAYS, *_WEEKDAYS.values()])
_DAY = r"(3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?"
_DAYS = rf"{_DAY}(?:[-\u2013]{_DAY})?"
_BEFORE_A_DECADE = r"early|mid-?|late|in (?:his|her|their|my|y?our)"
_BEFORE_A_DECADE += r"|(?:\d{3}|[6-9]|(?:the|his|her|their) \d)0'?s(?:,|,? and|,? or| to| slash)"
_BEFORE_A_TIME = r"at|by|until|till|from|to|between|and|before|after|around|since|it's|it (?:is|was)"
_HALF_OF_DAY = r"(?i:[ap](?:m\b|\.m\b\.?))"


def _month(name: str) -> str:
    return next(month for month in MONTHS.split("|") if month.startswith(name[:3]))


def _weekday(match: Match) -> str | None:
    is_dated = precedes(match, rf",? (?:\d\d? )?{_MONTH}| to {_WEEKDAY}\b|,? \d\d?(?::\d\d| ?[ap]m)")
    return _WEEKDAYS[match[1]] if is_dated or follows(match, f"{_WEEKDAY} to") else None


def _days(first: str, last: str | None) -> str:
    return " to ".join(map(ordinal, filter(None, (first, last))))


def _month_first(match: Match) -> str | None:
    """In "In March 20 ships sank" and "I gave Jan 5 dollars", the number is a count."""
    is_day = match[0][-1].isalpha() or follows(match, "on|the") or precedes(match, rf"{PHRASE_END}| [A-Z\d]")
    return f"{_month(match[1])} {_days(match[2], match[3])}" if is_day else None


def _all_in_digits(match: Match) -> str | None:
    """Nothing says which of 3/4/2020 is the month, so that one is not read as a date."""
    month = int(match["month"])
    day = int(match["day"])
    if match.start("year") != match.start():
        month, day = sorted((month, day))
        if day <= 12:
            return None
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return None
    return f"{MONTHS.split('|')[month - 1]} {ordinal(str(day))} {year(match['year'])}"


def _decade(match: Match) -> str | None:
    """30s may be seconds, so a short decade needs a sign that it is one."""
    mark, number = match.groups()
    if number.rstrip("0") == "1" and precedes(match, " of "):
        return cardinal(number).removeprefix("one ") + "s"
    is_decade = (
        (mark or re.fullmatch(r"(?:1\d|20)\d0", number) or follows(match, _BEFORE_A_DECADE))
        or (follows(match, "the|his|her|their|low|high|upper") and precedes(match, PHRASE_END))
        or precedes(match, r" (?:(?:to|and|or) '?[7-9]0s|music|songs?|style|fashion|era|rock|pop|movies?|BC|AD)\b")
    )
    return re.sub("y$", "ie", year(number) if number[2:] else cardinal(number)) + "s" if is_decade else None


def _time(match: Match) -> str:
    hours, minutes, seconds, half = match.groups("")
    words = [cardinal(str(int(hours)))]
    if seconds:
        words += [pair(each).replace("hundred", "oh oh") for each in (minutes, seconds)]
    elif minutes == "00" and not half:
        on_the_hour = "o'clock" if 1 <= int(hours) <= 12 else "hundred"
        # 4:00 is also how long a song or a mile takes.
        is_clock = follows(match, _BEFORE_A_TIME) and precedes(match, f"(?!/){PHRASE_END}| sharp| daily| [A-Z]")
        words.append(on_the_hour if is_clock or precedes(match, r" to \d+:00") else "oh oh")
    elif minutes.strip("0"):
        words.append(pair(minutes))
    return " ".join([*words, letters(half)]).rstrip()


DATES: list[Rule] = [
    (r"\b(?P<year>[12]\d{3})([-/])(?P<month>\d\d)\2(?P<day>\d\d)(?![\d/-])", _all_in_digits),
    (r"(?<![\w/-])(?P<month>\d\d?)([-/])(?P<day>\d\d?)\2(?P<year>[12]\d{3})(?![\d/-])", _all_in_digits),
    (rf"\b({_MONTH})[-\u2013]({_MONTH})", lambda match: f"{_month(match[1])} to {_month(match[2])}"),
    (rf"\b({_WEEKDAY}|{_MONTH}) ?[-\u2013] ?(?={_WEEKDAY}\b|{_MONTH})", r"\1 to "),
    (rf"(?<=\d) ?[-\u2013] ?(?={_MONTH} \d)", lambda match: "to" if follows(match, rf"{_MONTH} \d\d?") else None),
    (rf"\b({any_of(_WEEKDAYS)})\b(?:\.(?=,| [\da-z]| {_MONTH}))?", _weekday),
    (rf"\b({_MONTH}) {_DAYS}\b(?![.:,/]\d|%| {_HALF_OF_DAY}|(?<=\d) {_MONTH})", _month_first),
    (
        rf"(?<![\w.:,/$£€])(?:([Tt]he) )?{_DAYS} (?:of )?({_MONTH})(?!')",
        lambda match: f"{match[1] or 'the'} {_days(match[2], match[3])} of {_month(match[4])}",
    ),
    (rf"\b({_SHORT_MONTH})\.?(?= (?:19|20)\d\d\b)", lambda match: _month(match[1])),
]
DECADES_AND_TIMES: list[Rule] = [
    (r"(?<![\w.,$£€])('?)([1-9]\d{0,2}0)'?s\b", _decade),
    (r"(?i)\b((?:ratio|odds|scale)(?: of| is| are)? \d+):(?=\d)", r"\1 to "),
    (r"(?<=\d):(?=\d+ (?:ratio|odds|scale|aspect))", " to "),
    (rf"(?<![\w.:])(1[0-2]|0?[1-9])(?:[:.]([0-5]\d))?() ?({_HALF_OF_DAY})", _time),
    (rf"(?<![\d.:])([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?![:,]?\d)(?: ?({_HALF_OF_DAY}))?", _time),
]
