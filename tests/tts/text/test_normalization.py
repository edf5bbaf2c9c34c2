"""What is said for text as people write it."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lace_hf import LacePhonemeTokenizer, normalize_text
from lace_hf.tts.text.phonemes import phonemize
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
    "The Sun rose at 5.": "The Sun rose at five.",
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
    "a posi-\ntive conver- \r\n  sation, a gar\u2010\nden": "a positive conversation, a garden",
    "a posi\u00ad\ntive con\u00adver&shy;\nsation": "a positive conversation",
    "> A LONG CONVER-\n> SATION": "a long conversation",
    "state-of-the-\nart, mother-\nin-law, anti-\nFrench": "state-of-the- art, mother- in-law, anti- French",
    "pre-\nand post-war": "pre- and post-war",
    "It was posi-\n\nthen more": "It was posi- then more",
    "don\u00b4t, it&acute;s, I\u2032m, we\u201bre, he\u02cad": "don't, it's, I'm, we're, he'd",
    "I don`t think it`s in the `list`s": "I don't think it's in the lists",
    "6\u20322\u2033, 5\u2032 11\u2032\u2032, 6\u02b91\u02ba": "six foot two, five foot eleven, six foot one",
    "a 6\u2032 pole, 12\u2032 by 14\u2032": "a six foot pole, twelve feet by fourteen feet",
    "5\u2032 tall, the 5\u2032 end": "five feet tall, the five prime end",
    "x\u2032 at 40° 6\u2032": "x prime at forty degrees six prime",
    "A line that was wrapped by its editor to a width, and met\nMary there.": (
        "A line that was wrapped by its editor to a width, and met Mary there."
    ),
    "# Title\nSome **bold**, [a link](http://a.com) and `code`.": "Title. Some bold, a link and code.",
    "1. Mix\n2. Bake\n\n- eggs\n- milk\n\n• salt\n• oil": "one: Mix. two: Bake. eggs. milk. salt. oil",
    "|Name|Age|\n|-|-|\n|Jo|5|\n\n    Indented": "Name, Age. Jo, five. Indented",
    "100m at 10 m/s, 5m tall": "one hundred M at ten meters per second, five meters tall",
    "5 mW, 5 MW, 8 Gb, 8 GB": "five milliwatts, five megawatts, eight gigabits, eight gigabytes",
    "+3.2% of 1 000 000": "plus three point two percent of one million",
    "$20.5 at -5 °C": "twenty dollars fifty cents at minus five degrees Celsius",
    "$5-10 million, £4/month": "five to ten million dollars, four pounds per month",
    "1906, the 740s, a 30s wait": "nineteen oh six, the seven forties, a thirty S wait",
    "10-20%, 2-4 PM, 70s-80s": "ten to twenty percent, two to four P M, seventies to eighties",
    "9/11, 50/50, 8/10, 1½ lbs": "nine eleven, fifty fifty, eight slash ten, one and a half pounds",
    "2*x + 3*y, 1-2=5": "two times x plus three times y, one minus two equals five",
    "A flat on Mulholland Dr. Los Angeles": "A flat on Mulholland D R Los Angeles",
    "Use 5W-30 oil": "Use five W-thirty oil",
    "Ask Dr. Lee on Elm Dr. today": "Ask Doctor Lee on Elm Drive today",
    "Springfield, IL 62704": "Springfield, I L six two seven zero four",
    "(123)-123-5678": "one two three, one two three, five six seven eight",
    "123.123.0.40, v2.10.3": "one two three dot one two three dot zero dot four zero, v two point ten point three",
    "I said no. 5 people left.": "I said no. five people left.",
    "All 12 march on, 4 July last": "All twelve march on, the fourth of July last",
    "In March 20 ships sank": "In March twenty ships sank",
    "The US, UK and EU": "The US, UK and EU",
    "US GDP": "US GDP",
    "<ul><li><b>a coat</b></li><li>10<sup>2</sup></li></ul><!-- x -->": "a coat. ten to the power of two",
    "a<b and c>d": "a less than b and c greater than d",
    "~~~ Chapter One ~~~\nIt was **dark**.": "Chapter One. It was dark.",
    "|Name|\n|-|\n|Jo|extra|": "Name. Jo, extra",
}
# Each kind is read plainly where nothing shows its meaning, and in full where something does.
READINGS |= {
    "350 W 42nd St": "three hundred and fifty W forty second Street",
    "Route 66 W to Flagstaff, I-80 W": "Route sixty six W to Flagstaff, I-eighty W",
    "12 W, 3 L, size 5 L shirts": "twelve W, three L, size five L shirts",
    "1600 L St NW": "sixteen hundred L Street NW",
    "a 4g network, My 5g plan, 3g and 5h": "a four G network, My five G plan, three G and five H",
    "200 g of flour, a 60 W bulb": "two hundred grams of flour, a sixty watt bulb",
    "3 m long, 0.5 s, 74.0 W": "three meters long, zero point five seconds, seventy four point zero W",
    "$1.5 mln, $4.5 mil": "one point five million dollars, four point five million dollars",
    "$1.25 B, $1.5 trn": "one point two five billion dollars, one point five trillion dollars",
    "£1.5 m to build a $5 B movie": "one point five million pounds to build a five dollar B movie",
    "€2,5 million, €5,99, 2,5%": "two point five million euros, five euros ninety nine cents, two point five percent",
    "₹5 lakh": "five lakh rupees",
    "It costs 1999 dollars": "It costs one thousand nine hundred and ninety nine dollars",
    "2048 bytes, n = 1024": "two thousand and forty eight bytes, n equals one thousand and twenty four",
    "1066": "ten sixty six",
    "In 2020 people left": "In twenty twenty people left",
    "a 4:00 mile, 3:00 long, at 8:00 per mile": "a four oh oh mile, three oh oh long, at eight oh oh per mile",
    "at 4:00, or 9:00-17:00": "at four o'clock, or nine o'clock to seventeen hundred",
    "He said so.² Others disagree.³": "He said so. two Others disagree. three",
    "Moor et al.² found": "Moor et al two found",
    "x², 5 m², E = mc²": "x squared, five square meters, E equals mc squared",
    "Table 2-3 shows Figure 4-7": "Table two dash three shows Figure four dash seven",
    "Room 3-14, Case 12-345": "Room three dash fourteen, Case twelve dash three hundred and forty five",
    "The 9-11 attacks": "The nine dash eleven attacks",
    "7-11 is open": "seven dash eleven is open",
    "5~10 people, ~20 cars": "five to ten people, about twenty cars",
    "We won 3-1 in 1914-18": "We won three to one in nineteen fourteen to eighteen",
    "It moved to 3/4. Due: 1/2": "It moved to three slash four. Due: one slash two",
    "The deadline is 1/3.": "The deadline is one slash three.",
    "1/4-1/2 cup": "one quarter to one half cup",
    "f**k that sh*t, sh*t": "f star star k that sh star t, sh star t",
    "Dem. Rep. Congo": "Dem. Rep Congo",
    "I went to Elm St. Mary was there.": "I went to Elm S T Mary was there.",
    "On Monday Lt. Col. Ray spoke": "On Monday Lieutenant Colonel Ray spoke",
    "Use the <title> tag, the <p> tag or <table>": "Use the (title) tag, the (p) tag or (table)",
    "He said [sic](laughs) okay.": "He said (sic)(laughs) okay.",
    "-5--2": "minus five dash minus two",
    "476-1453": "four hundred and seventy six dash one thousand four hundred and fifty three",
    "Call 476-1453": "Call four seven six, one four five three",
    "in her 30s now, the 90s timeout": "in her thirties now, the ninety seconds timeout",
    "a 1:50,000 map": "a one, fifty thousand map",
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
def test_no_word_is_lost_and_only_words_and_punctuation_are_left(jumbles):
    said = normalize_text("zebra " + "".join(f"{jumble} zebra " for jumble in jumbles))
    assert said.count("zebra") == len(jumbles) + 1
    assert re.fullmatch(r"[A-Za-z \"'(),.:;!?-]+", said)


SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
SMALL += " seventeen eighteen nineteen"
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
DIGITS = {word: str(value) for value, word in [*enumerate(SMALL.split()), *enumerate(TENS.split(), 2)]}
DIGITS |= dict.fromkeys(["oh", "hundred", "thousand", "million", "billion", "trillion", "and", "point"], "")
WORDS = "march may no in sat sun second fig miss us it coat"
# Each form, with the only words that it may add to its numbers.
FORMS = {
    "{}": "",
    "{}.{}": "",
    "{},{}": "",
    "{} {}": "",
    "{}.{}.{}.{}": "dot",
    "{}-{}": "to dash",
    "{}-{}-{}": "",
    "+{}%": "plus percent",
    "-{} °C": "minus degree degrees celsius",
    "${}.{}": "dollar dollars cent cents",
    "{}m": "m",
    "{} W": "w",
    "{} mW": "milliwatt milliwatts",
    "{}*x-{}={}": "times x minus equals",
    "<b>{}</b>": "",
}


@pytest.mark.parametrize("seed", range(5))
def test_every_digit_and_word_is_said_in_order_and_no_word_is_invented(seed):
    """Zeros are left out of the comparison, as a number's name does not count them."""
    rng = random.Random(seed)
    for form in [*FORMS] * 10:
        numbers = [str(rng.randrange(10 ** rng.choice([1, 2, 3, 4, 5, 9, 18]))) for _ in range(form.count("{}"))]
        before, after = rng.choices(WORDS.split(), k=2)
        text = f"Then {before} {form.format(*numbers)} {after} here"
        _, first, *said, last, _ = re.findall("[a-z]+", normalize_text(text).lower())
        assert (first, last) == (before, after), text
        assert set(said) <= {*DIGITS, *FORMS[form].split()}, text
        heard = "".join(DIGITS.get(word, "") for word in said)
        assert heard.replace("0", "") == "".join(numbers).replace("0", ""), text


@pytest.mark.parametrize(
    ("text", "sounds"), [("an IV drip", "I V drip"), ("Rocky II", "Rocky two"), ("the U.S.A. won", "U S A- won")]
)
def test_espeak_is_left_nothing_to_guess(text, sounds):
    assert phonemize(normalize_text(text), "en-us").endswith(phonemize(sounds, "en-us"))


def test_the_letter_a_is_not_the_article():
    assert "ɐ" not in phonemize("plan A works", "en-us")
    assert phonemize("A plan works", "en-us").startswith("ɐ")


@pytest.mark.parametrize(
    "text", ["Moor et al. [2011] found it.", "See Eq. (4) now.", "Take (i) cats, (ii) dogs.", "At 3 p.m. ET we go."]
)
def test_a_citation_or_a_label_ends_no_sentence(text):
    assert [each.text for each in split_sentences(text, "en-us")] == [text]


def test_sentences_end_where_a_reader_would_end_them():
    text = "Dr. Who met J. Smith on Jan. 5 at 3.5 km. “Really?” she said.\r\n\r\n* * *\n\nA ∯ sign. 1. One"
    expected = [("Dr. Who met J. Smith on Jan. 5 at 3.5 km.", False), ("“Really?” she said.", True)]
    assert split_sentences(text, "en-us")[:2] == expected
    assert " ".join(each.text for each in split_sentences(text, "en-us")[2:]) == "A ∯ sign. 1. One"


def test_a_long_paragraph_is_split_whole():
    sentences = [f"This is the sentence with {number} words in it." for number in range(300)]
    assert [each.text for each in split_sentences(" ".join(sentences), "en-us")] == sentences
