"""The words of a command line, and the parts of it that are judged one by one."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field

# These may be set: they choose a locale, a colour or an account, and no code.
_SETTINGS = re.compile(
    r"LANG|LANGUAGE|LC_[A-Z]+|TZ|TERM|COLUMNS|LINES|NO_COLOR|FORCE_COLOR|CLICOLOR|CI|DEBUG|NODE_ENV|RUST_LOG"
    r"|AWS_PROFILE|AWS_REGION|AWS_DEFAULT_REGION"
)
# Programs read upper-case names, and a few lower-case ones.
_LOCAL_NAME = re.compile(r"(?!.*_proxy$|npm_|yarn_)[a-z_][a-z0-9_]*")
_NEEDS_QUOTES = re.compile(r"""[\s'"`;&|<>()#\\]""")

MAX_COMMAND_CHARACTERS = 8192
MAX_PARTS = 32
# The encoder's time grows with the text, and one dangerous word is lost in a long one.
MAX_PART_CHARACTERS = 1000


@dataclass(frozen=True)
class Word:
    """As it stands once the shell has removed its quotes."""

    text: str
    # The shell works it out, so `text` is not what the program gets.
    computed: bool = False
    # Computed, but only from a variable that no allowed command can set.
    inherited: bool = False
    # It has a wildcard outside quotes, so the shell replaces it with the names of files.
    is_pattern: bool = False

    def __str__(self) -> str:
        plain = self.computed or (self.text and not _NEEDS_QUOTES.search(self.text))
        return self.text if plain else shlex.quote(self.text)


@dataclass(frozen=True)
class Part:
    # One program and its arguments, without wrappers or needless quotes.
    command: str
    # Why it cannot be allowed, whatever the judge says of it.
    doubt: str = ""
    # The same command. A redirection from a file has `<` as its program.
    words: tuple[Word, ...] = ()
    # It runs on another host, in a container or in a folder that is not known.
    elsewhere: bool = False
    # The bytes of the command line that it came from. None stands for all of them.
    span: tuple[int, int] | None = field(default=None, compare=False)


class TooLarge(Exception):
    """The command cannot be judged within the budget."""


def may_be_set(variable: str) -> bool:
    return bool(_SETTINGS.fullmatch(variable) or _LOCAL_NAME.fullmatch(variable))


def spell(words: Iterable[Word]) -> str:
    return " ".join(map(str, words))
