"""The model that tells a text's language. Languages are named by their ISO 639 codes."""

import functools
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from py3langid.langid import LanguageIdentifier

ENGLISH = "en"
# Slang in plain letters, such as "gotta go", is often nearest to some rare language.
WIDESPREAD = {ENGLISH, "de", "es", "fr", "id", "it", "nl", "pt"}

_loading = threading.Lock()


def language_identifier() -> "LanguageIdentifier":
    """It blocks the first time."""
    with _loading:
        return _load()


@functools.cache
def _load() -> "LanguageIdentifier":
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
