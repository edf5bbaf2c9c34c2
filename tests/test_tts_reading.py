"""What is said for text as people write it."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lace_hf import LacePhonemeTokenizer, normalize_text
from lace_hf.tts.text.sentences import split_sentences

READINGS = {
    "She moved there in 1987.": "She moved there in nineteen eighty seven.",
    "Doors open at 10:00 and shut at 09:08.": "Doors open at ten o'clock and shut at nine oh eight.",
    "At 9:05 on 3 May 1984.": "At nine oh five on the third of May nineteen eighty four.",
    "It opened on Jan. 5.": "It opened on January fifth.",
    "Louis XIV, Chapter IX": "Louis the fourteenth, Chapter nine",
    "Henry VIII's part in World War I was nil": "Henry the eighth's part in World War one was nil",
    "The part I like, James I think, is Plan C": "The part I like, James I think, is Plan C",
    "Sam Reed Jr. won race No. 5, Leeds vs. York, over 3 km.": (
        "Sam Reed junior won race number five, Leeds versus York, over three kilometers."
    ),
    "Elm St. near St. Paul's, e.g. here": "Elm Street near Saint Paul's, for example here",
    "The Sun rose at 5.": "The sun rose at five.",
    "7 * 3 - 1 < 25": "seven times three minus one less than twenty five",
    "2*3*4 >= 2^3": "two times three times four greater than or equal to two to the power of three",
    "TELL US WHY IT BROKE": "tell us why it broke",
    "The FBI is in the US": "The FBI is in the US",
    "The 1st, 22nd and 3rd-party": "The first, twenty second and third-party",
    "the 1990s, the '80s and 1800s": "the nineteen nineties, the eighties and eighteen hundreds",
    "It was -5 degrees, or -3.5°C.": "It was minus five degrees, or minus three point five degrees Celsius.",
    "Pages 10-20, 1990-1995, 3\u20135 days": (
        "Pages ten to twenty, nineteen ninety to nineteen ninety five, three to five days"
    ),
    "In 2020 1,500 of the thousands paid a thousand, or 5 thousand.": (
        "In twenty twenty one thousand five hundred of the thousands paid a thousand, or five thousand."
    ),
    "1000, 1,500, 21,000 or $1,000": (
        "one thousand, one thousand five hundred, twenty one thousand or one thousand dollars"
    ),
    "Add 1/2 cup and 2 3/4 spoons": "Add one half cup and two and three quarters spoons",
    "Call 555-123-4567": "Call five five five, one two three, four five six seven",
    "Call (020) 555-0199": "Call zero two zero, five five five, zero one nine nine",
    "See https://a.org/b_c?x=1.": (
        "See HTTPS colon slash slash a dot org slash b underscore c question mark x equals one."
    ),
    "Mail jo.b@example.org": "Mail jo dot b at example dot org",
    "$3.50, £1, €2,500 or -$4.00": (
        "three dollars fifty cents, one pound, two thousand five hundred euros or minus four dollars"
    ),
    "$ 1,500, 20 € or 3.50£": "one thousand five hundred dollars, twenty euros or three pounds fifty pence",
    "US$ 5 million": "five million US dollars",
    "a $5 bill for $5": "a five dollar bill for five dollars",
    "a 1,000 m run, the 2-km walk and 6 ft": "a one thousand meter run, the two kilometer walk and six feet",
    "$5M, $1.25 million or $0.99": "five million dollars, one point two five million dollars or ninety nine cents",
    'He is 5\'11" and "80kg"': 'He is five foot eleven and "eighty kilograms"',
    "π ≈ 3.14 😀 ﬁne": "pi is about three point one four grinning face fine",
    "Chapter One\nIt was dark.": "Chapter One. It was dark.",
    "A line that was wrapped by its editor to a width, and met\nMary there.": (
        "A line that was wrapped by its editor to a width, and met Mary there."
    ),
    "# Title\nSome **bold**, [a link](http://a.com) and `code`.": "Title. Some bold, a link and code.",
    "1. Mix\n2. Bake\n\n- eggs\n- milk\n\n• salt\n• oil": "one: Mix. two: Bake. eggs. milk. salt. oil",
    "|Name|Age|\n|-|-|\n|Jo|5|\n\n    Indented": "Name, Age. Jo, five. Indented",
}


@pytest.mark.parametrize("text", READINGS)
def test_text_is_read_as_people_would(text):
    assert normalize_text(text) == READINGS[text]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("你好", "Chinese script"),
        ("Say привет", "Cyrillic script"),
        ("καλημέρα", "Greek script"),
        ("caf\ufffd", "encoding"),
        ("7" * 5000, "5,000 characters with no space"),
    ],
    ids=range(5),
)
def test_what_cannot_be_said_is_refused_by_name(text, message):
    for read in (normalize_text, LacePhonemeTokenizer()):
        with pytest.raises(ValueError, match=message):
            read(text)


def test_another_language_keeps_its_letters_and_numbers():
    assert normalize_text("# Привет\n5 раз", "ru") == "Привет. 5 раз"


PIECES = ["0", "7", "12", "1987", "007", "IV", "Jan.", "km", "p.m.", *"$£%-+/:.,\"()*=<&#°½'♨∯  \n"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), min_size=1, max_size=4))
def test_no_word_is_lost_and_only_words_and_marks_are_left(jumbles):
    said = normalize_text("zebra " + "".join(f"{jumble} zebra " for jumble in jumbles))
    assert said.count("zebra") == len(jumbles) + 1
    assert re.fullmatch(r"[A-Za-z \"'(),.:;!?-]+", said)


def test_sentences_end_where_a_reader_would_end_them():
    text = "Dr. Who met J. Smith on Jan. 5 at 3.5 km. “Really?” she said.\r\n\r\n* * *\n\nA ∯ sign. 1. One"
    expected = [("Dr. Who met J. Smith on Jan. 5 at 3.5 km.", False), ("“Really?” she said.", True)]
    assert split_sentences(text, "en-us")[:2] == expected
    assert " ".join(each.text for each in split_sentences(text, "en-us")[2:]) == "A ∯ sign. 1. One"


def test_a_long_paragraph_is_split_whole():
    sentences = [f"This is the sentence with {number} words in it." for number in range(300)]
    assert [each.text for each in split_sentences(" ".join(sentences), "en-us")] == sentences
