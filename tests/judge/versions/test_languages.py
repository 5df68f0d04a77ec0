import pytest

from pilothouse_judge.versions.languages import Languages
from tests.judge.versions.harness import EXAMPLES

ENGLISH = [text for texts in EXAMPLES.values() for text in texts]
SPANISH = [
    "Quiero reservar una mesa",
    "¿A qué hora abren?",
    "Quiero hablar con una persona",
    "Cancela mi reserva",
]


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("Quiero cancelar la reserva H-4821, por favor", "es"),
        ("Bitte stornieren Sie meine Reservierung", "de"),
        ("JE VOUDRAIS ANNULER MA RÉSERVATION", "fr"),
        ("请取消我的预订H-4821", "zh"),
        ("Отмените бронирование, пожалуйста", "ru"),
    ],
)
def test_another_language_is_named(text, language):
    assert Languages(ENGLISH).untaught(text) == language


def test_short_texts_codes_names_and_slang_are_no_language():
    texts = ["", "ok", "hola", "H-4821", "12/03 14:30", "ana@example.es", "🙏", "gotta go", "cancel sim card"]
    texts += ["José Martínez García", "Send it to 12 Rue de la Paix, Paris", "Bonjour, I would like a table"]
    languages = Languages(ENGLISH)
    assert [text for text in texts if languages.untaught(text)] == []


def test_the_examples_say_which_languages_are_served():
    spanish, english = "Por favor anulen la visita del lunes", "Please cancel my visit on Monday"
    assert [Languages(SPANISH).untaught(text) for text in (spanish, english)] == ["", "en"]
    both = Languages(ENGLISH + SPANISH)
    assert [both.untaught(text) for text in (spanish, english)] == ["", ""]
    assert [both.likeliest(text) for text in (spanish, english)] == ["es", "en"]


def test_examples_that_show_no_language_turn_nobody_away():
    assert Languages(["hi", "bye"]).untaught("I would like to book a table") == ""
