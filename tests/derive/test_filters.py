"""The filter's detectors, on text alone."""

import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driftline.derive.filters import near_duplicates as minhash
from driftline.derive.filters.contamination import Questions
from driftline.derive.filters.redaction import Redactor

# Made up here, in pieces, so that no scanner takes this file for a leak.
AWS, GITHUB, OPENAI = "AKIA" + "Q7" * 8, "ghp_" + "a1B2" * 9, "sk-proj-" + "x9Y_" * 10
JWT = "eyJ" + "hbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0." + "c2lnbmVk" * 3
PEM = "-----BEGIN RSA PRIVATE " + "KEY-----\nTWFk-ZSB1cA==\n-----END RSA PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ("first.last+tag@mail.example.co.uk", "EMAIL"),
        ("zoë@exämple.org", "EMAIL"),
        ("o'neill@example.ie", "EMAIL"),
        ("buyer%40example.com", "EMAIL"),
        ("(212) 555-0142", "PHONE"),
        ("555-010-4477", "PHONE"),
        ("+1 415 555 0132", "PHONE"),
        ("+442079460958", "PHONE"),
        ("020 7946 0958", "PHONE"),
        ("4111 1111 1111 1111", "CARD"),
        ("378282246310005", "CARD"),
        ("DE89 3704 0044 0532 0130 00", "IBAN"),
        ("GB82WEST12345698765432", "IBAN"),
        ("536-90-4399", "SSN"),
        ("203.0.113.7", "IP"),
        ("2001:db8::8a2e:370:7334", "IP"),
        *((key, "SECRET") for key in (AWS, GITHUB, OPENAI, JWT, PEM)),
    ],
)
@pytest.mark.parametrize("around", ["Use {}.", "<{}>, then", "是{}吗", '"a\\n{}\\n"'])
def test_what_is_found_is_replaced_whole(value, kind, around):
    assert Redactor().text(around.format(value)) == around.format(f"[{kind}_1]")


@pytest.mark.parametrize(
    "text",
    [
        "12 * 345 = 4140, and 2125550142 - 100 - 200 - 3000 is large",
        "3.4111111111111111 and 4111 1111 1111 1112",
        "On 2024-05-15 at 15:00:00, flight HAT136 cost $1,250.00 (card credit_card_4421486)",
        "x[::2], std::vec, @decorator, a @ b.T, 127.0.0.1, numpy==1.26.4.1",
        "password = os.environ['PASSWORD']; token = tokenizer.encode(text)",
        "The key is 42, and sk-learn-compatible models need max_tokens=100000000000000",
        'git@github.com:a/b.git, logo@2x.png, Basic understanding, password: "<yours>"',
        "commit 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b, call_oIHazX6yQrB8hUwl4cRilFKj",
    ],
)
def test_sums_dates_and_code_are_left_alone(text):
    assert Redactor().text(text) == text


def test_a_value_has_one_placeholder_in_text_arguments_and_keys():
    arguments = {"to": "A@Example.com", "card": 4111111111111111, "password": "swordfish"}
    given = [
        "b@example.com or a@example.com?",
        json.dumps(arguments),
        {"a@example.com": {"phone": "5550104477"}},
    ]
    text, written, nested = Redactor().value(given)
    assert text == "[EMAIL_1] or [EMAIL_2]?"
    assert json.loads(written) == {"to": "[EMAIL_2]", "card": "[CARD_1]", "password": "[SECRET_1]"}
    assert nested == {"[EMAIL_2]": {"phone": "[PHONE_1]"}}
    assert Redactor().text("db://app:s3cret-word@db/x") == "db://app:[SECRET_1]@db/x"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7,415-555-2671,4111111111111111,12/27", "7,[PHONE_1],[CARD_1],12/27"),
        ("chats2:415-555-2671/0", "chats2:[PHONE_1]/0"),
        ("ES91 2100 0418 4502 0005 1332 EUR", "[IBAN_1] EUR"),
        ("+44 20 7946 0958 2 times", "[PHONE_1] 2 times"),
        ('"password": "p(s) w&rd!", "n": "1"', '"password": "[SECRET_1]", "n": "1"'),
        ('{\\"password\\": \\"a b c d\\"}', '{\\"password\\": \\"[SECRET_1]\\"}'),
        ("Authorization: Basic dXNlcjpwYXNzd29yZA==", "Authorization: Basic [SECRET_1]"),
    ],
)
def test_a_value_ends_where_its_neighbours_begin(text, expected):
    assert Redactor().text(text) == expected


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a@b.io", "\n", '"', "\\", " ", "é", "212-555-0142", "<"])))
def test_json_stays_json_and_keeps_no_address(pieces):
    redacted = Redactor().text(json.dumps({"text": " ".join(pieces)}))
    assert not {"@", "5"} & set(json.loads(redacted)["text"])


def sentence(seed, length=40):
    draw = random.Random(seed)
    return " ".join(f"w{draw.randrange(5000)}" for _ in range(length))


def test_a_question_is_found_in_any_case_spacing_and_wrapping_but_a_template_is_not():
    template = "Solve this problem step by step and put the answer in a box."
    found = Questions(
        [
            [f"{template} {sentence(n, 20)}" for n in range(20)],
            ["Why?", "一个苹果两元三个苹果多少钱"],
        ]
    ).is_in
    quoted = sentence(3, 20).upper().replace(" ", ",\n ")
    assert found(f"Homework:{quoted}. Thanks!", is_prompt=False)
    assert found("请问：一个苹果两元，三个苹果多少钱？", is_prompt=True)  # noqa: RUF001
    assert not found(f"{template} {sentence(99)}", is_prompt=True)
    assert not found(sentence(3, 9), is_prompt=True)
    assert found("why", is_prompt=True) and not found("Why not?", is_prompt=True)


def test_of_texts_that_are_alike_the_first_in_the_order_stays():
    texts = [sentence(n, 120) for n in range(200)]
    texts += [texts[0].upper(), f"{texts[1]} thanks", texts[2][:300], texts[3]]
    signatures = minhash.signatures_of(map(minhash.shingles_of, texts))
    kinds, order = np.zeros(len(texts), np.uint64), np.arange(len(texts))
    kinds[203] = 1
    assert np.flatnonzero(minhash.near_duplicates(signatures, kinds, order, 0.9)).tolist() == [
        200,
        201,
    ]
    assert np.flatnonzero(
        minhash.near_duplicates(signatures, kinds, order[::-1], 0.9)
    ).tolist() == [0, 1]


def test_another_operator_makes_another_text():
    assert (
        minhash.shingles_of("12+3") == minhash.shingles_of("12 + 3") != minhash.shingles_of("12-3")
    )


def test_vowel_marks_are_part_of_a_word():
    assert minhash.shingles_of("दिन") == {"दिन"} != minhash.shingles_of("दान")
