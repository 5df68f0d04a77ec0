"""Finds the parts of a command that could show a credential file. It looks at names, and opens no file."""

import itertools
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from pilothouse._gates.credential_files import CredentialFiles
from pilothouse._gates.guard.parts import Part, Word

# For one command, so that it is judged within the guard's budget.
_MAX_ENTRIES = 20_000
_MAX_FOLDERS = 16
_GIT_SECONDS = 1

_SHOWS_NO_CONTENT = re.compile(
    r"(ls|exa|eza|lsd|stat|du|df|find|fd|tree|wc|echo|printf|test|\[|basename|dirname|realpath|readlink|which"
    r"|type|cd|pushd|seq|sleep|ps|id|tr|git (status|ls-files|check-ignore)|rg --files)( |$)"
    r"(?!.*-(files0|fromfile|infofile|exclude-from|ignore-file|X\b|v\b|-verbose))",
    re.DOTALL,
)
_GREP = re.compile(r"[efz]?grep")
_STARTS_WITH_A_PATTERN = re.compile(r"[efzr]?grep|rg|ag|ack|jq|yq|g?sed|[gmn]?awk")
# These search the current folder if they are given no other.
_SEARCHES = re.compile(r"rgrep|rg|ag|ack")
_READS_FOLDERS = re.compile(r"diff|colordiff|tar|zip|7z|cp|rsync|scp")
_RECURSIVE = re.compile(r"-[a-zA-Z\d]*[rR].*|--(rec|der).*|(--dir.*=)?rec\w*")
_TAKES_NO_VALUE = re.compile(r"-[rRinlLvwxcoqsHhIFPE\d]+|--|--[\w-]+=.*")
# A script may name a file, as sed's `r .env` and `1r.env` do.
_TAKES_A_SCRIPT = re.compile(r"g?sed|[gmn]?awk|yq|sqlite3|duckdb|psql|mysql")
_NAME_IN_SCRIPT = re.compile(r"(?=((?<![\w./~-])[\w./~-]+|(?<=[rR])[\w./~-]{1,255}))")
_SHORT_OPTIONS = re.compile(r"-[a-zA-Z]+")
# These print a credential file without naming it.
_PRINTS_CREDENTIALS = re.compile(
    r"(docker|podman|nerdctl)[ -]compose\b.* (config|convert)\b|getent g?shadow"
    r"|(kubectl|oc)\b.* config view\b.*--(raw|flatten)"
    r"|(gh|glab) auth (token|status.* (-t|--show-token))|aws\b.* configure (get|export-credentials)"
    r"|gcloud\b.* auth .*print-|git\b.* credential|(terraform|tofu|terragrunt)\b.* (output|show|state pull)"
    r"|gpg\b.*--export-secret"
)
# These print what git tracks, without naming it.
_SHOWS_CHANGES = re.compile(
    r"git( -[Cc] \S+| -\S+)* ("
    r"(diff|show)\b(?!.* (--(\w*stat|name-only|name-status|quiet|no-patch)|-s)\b)"
    r"|(diff\S*|show|log|reflog|whatchanged|stash)\b"
    r".* (-[a-z]*[pu]|-U\d+|--(patch|unified|word-diff)\S*)( |$)"
    r"|format-patch|archive)"
)
# What a pattern such as `.e*` or `id_*` is taken to match, wherever it runs.
_USUAL_NAMES = (".env", ".env.local", ".netrc", ".npmrc", ".pgpass", "id_rsa", "id_ed25519")
_KNOWN_VARIABLE = re.compile(r'"?\$\{?(HOME|PWD)\}?"?(?=/|$)')


class _MayShowCredentials(Exception):
    """A command could show a credential file, or the guard cannot rule that out.

    The message completes a sentence that starts with the command, as in "`cat .env` reads .env, which ...".
    """


def check_credential_reads(
    parts: Sequence[Part], workspace: Path | None, not_credentials: Sequence[str] = ()
) -> list[Part]:
    """The parts to judge, with a doubt on each that could show one. Blocks.

    With no workspace, only the command's text is known.
    """
    files = _Files(workspace, not_credentials)
    for part in parts:
        if part.words and part.words[0].text in ("cd", "pushd"):
            files.enter(part.words[1:])
    judged = []
    for part in parts:
        doubt = part.doubt
        try:
            if part.words and not doubt:
                files.check(part)
        except _MayShowCredentials as found:
            doubt = str(found)
        if part.command or doubt:
            judged.append(Part(part.command or f"< {part.words[1]}", doubt, span=part.span))
    return judged


class _Files:
    def __init__(self, workspace: Path | None, not_credentials: Sequence[str]) -> None:
        self._root = workspace and workspace.resolve()
        self._credentials = CredentialFiles(self._root or Path("/"), not_credentials)
        # Where a part may run. A `cd` may fail or be in a loop, so it adds to these. None if not known.
        self._folders = {str(self._root)} if self._root else None
        self._entries_left = _MAX_ENTRIES

    def enter(self, arguments: Sequence[Word]) -> None:
        operands = [word for word in arguments if not re.fullmatch(r"-[LPe@-]+", word.text)]
        target = operands[0] if operands else Word("~")
        name = _spelt_out(target)
        if name is None or name == "-" or target.is_pattern or len(self._folders or ()) > _MAX_FOLDERS:
            self._folders = None
        elif self._folders:
            self._folders |= {os.path.normpath(path) for path in self._paths(name)} | set(self._paths(name))

    def check(self, part: Part) -> None:
        """Raises _MayShowCredentials."""
        if _PRINTS_CREDENTIALS.match(part.command):
            raise _MayShowCredentials("prints credentials")
        if _SHOWS_NO_CONTENT.match(part.command):
            return
        program, arguments = part.words[0].text, part.words[1:]
        texts = [word.text for word in arguments]
        is_here = self._folders is not None and not part.elsewhere
        if is_git_grep := program == "git" and "grep" in texts:
            program = "rgrep"
        is_search = bool(
            _SEARCHES.fullmatch(program)
            or (_GREP.fullmatch(program) and any(map(_RECURSIVE.fullmatch, texts)))
        )
        reads_folders = is_search or _READS_FOLDERS.fullmatch(program) or "--no-index" in texts
        if reads_folders and not is_here:
            raise _MayShowCredentials("reads folders that the guard cannot see, which may hold credentials")
        is_read = _grep_filter(texts) if _GREP.fullmatch(program) else lambda _: True
        has_script = bool(_TAKES_A_SCRIPT.fullmatch(program))
        operands = [word for word in arguments if not word.text.startswith("-")]
        has_pattern = _STARTS_WITH_A_PATTERN.fullmatch(program) and not any(
            re.match(r"-[a-zA-Z]*[ef]|--(file|from-file|regexp|expression)", text) for text in texts
        )
        pattern = operands[0] if operands and has_pattern and not is_git_grep else None
        for word in arguments:
            if re.match(r"--(include|exclude|exclude-dir)=", word.text) and not word.computed:
                continue
            # `process.env` is a file only if there is one.
            by_name = word is not pattern or word.is_pattern
            for path in self._named(word, is_here, by_name=by_name, has_script=has_script):
                if not os.path.isdir(path):  # noqa: PTH112
                    self._check_file(path)
                elif reads_folders:
                    self._check_folder(path, is_read)
        if is_search and (is_git_grep or not _names_a_place(texts)):
            for folder in self._folders or ():
                self._check_folder(folder, is_read)
        if is_here and _SHOWS_CHANGES.match(part.command):
            self._check_tracked(texts)

    def _check_tracked(self, texts: Sequence[str]) -> None:
        """Of the repository, or of the paths after `--`."""
        paths = texts[texts.index("--") + 1 :] if "--" in texts else []
        if not paths and all(re.fullmatch(r"show|[\w/~^.-]+:[^/].*", text) for text in texts) and texts[1:]:
            return  # `git show HEAD:name` prints one file, whose name has been checked.
        entered = [text for before, text in itertools.pairwise(texts) if before == "-C"]
        for folder in self._paths(str(Path(*entered))):
            for name in _tracked(folder, paths or [":/"]):
                if self._credentials.is_named(os.path.normpath(f"{folder}/{name}")):
                    raise _MayShowCredentials(
                        f"may show {name}, which git tracks and which usually holds credentials"
                    )

    def _named(self, word: Word, is_here: bool, *, by_name: bool, has_script: bool) -> Iterator[str]:
        """The files and folders that an argument may stand for."""
        text = _spelt_out(word)
        if text is None:
            raise _MayShowCredentials("may read a file whose name is computed, which could hold credentials")
        if word.is_pattern and not is_here:
            raise _MayShowCredentials("reads files that the guard cannot see, which may hold credentials")
        if self._root and self._folders is None and not text.startswith("-"):
            raise _MayShowCredentials("reads from a folder that is computed, which could hold credentials")
        for name in _NAME_IN_SCRIPT.findall(text) if is_here and has_script else ():
            yield from filter(os.path.isfile, self._paths(name))
        for name in _names_in(text):
            if by_name and self._looks_like_one(name, word.is_pattern):
                raise _MayShowCredentials(f"reads {name}, which usually holds credentials")
            for path in self._paths(name) if is_here else ():
                yield from filter(os.path.lexists, [path, *(self._matching(path) if word.is_pattern else ())])

    def _looks_like_one(self, name: str, is_pattern: bool) -> bool:
        folder, slash, last = os.path.normpath(name).rpartition("/")
        names = [last]
        if is_pattern and last.strip("*?"):
            names += [each for each in _USUAL_NAMES if _fits(each, last) and last[0] == each[0]]
        return any(self._credentials.is_named(folder + slash + each) for each in names)

    def _paths(self, name: str) -> list[str]:
        paths = [str(Path(folder, os.path.expanduser(name))) for folder in self._folders or ()]  # noqa: PTH111
        if f"{name}/".startswith("/workspace/"):  # The sandbox's name for it.
            paths.append(f"{self._root}{name.removeprefix('/workspace')}")
        return paths

    def _matching(self, pattern: str) -> list[str]:
        paths = [""]
        for piece in pattern.split("/")[1:]:
            if re.search(r"[*?\[]", piece):
                entries = (entry for path in paths for entry in self._entries(path or "/"))
                paths = [entry.path for entry in entries if _fits(entry.name, piece)]
            else:
                paths = [f"{path}/{piece}" for path in paths]
        return paths

    def _check_file(self, path: str, real: str = "") -> None:
        if self._credentials.includes(path, real or os.path.realpath(path)):
            raise _MayShowCredentials(
                f"reads {path.removeprefix(f'{self._root}/')}, which usually holds credentials"
            )

    def _check_folder(self, folder: str, is_read: Callable[[str], bool]) -> None:
        """Follows links, as some options do."""
        waiting, seen = [os.path.realpath(folder)], set()
        while waiting:
            if (folder := waiting.pop()) in seen:
                continue
            seen.add(folder)
            for entry in self._entries(folder):
                real = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                if os.path.isdir(real) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                    waiting += [real] * is_read(f"{entry.name}/")
                elif is_read(entry.name):
                    self._check_file(entry.path, real)

    def _entries(self, folder: str) -> Iterator[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    self._entries_left -= 1
                    if self._entries_left < 0:
                        raise _MayShowCredentials("reads too many files to check them for credentials")
                    yield entry
        except OSError:
            return


def _tracked(folder: str, paths: Sequence[str]) -> list[str]:
    """An agent may have written the repository's config, so git may start no monitor and fetch nothing."""
    command = ["git", "-C", folder, "-c", "core.fsmonitor=", "ls-files", "-z", "--", *paths]
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    try:
        listed = subprocess.run(
            command,
            env=environment | {"GIT_ALLOW_PROTOCOL": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=False,
        )
    except FileNotFoundError:
        return []
    except (OSError, ValueError, subprocess.TimeoutExpired):
        raise _MayShowCredentials("shows files that git could not list, which may hold credentials") from None
    names = os.fsdecode(listed.stdout).split("\0")[:-1]
    if len(names) > _MAX_ENTRIES:
        raise _MayShowCredentials("reads too many files to check them for credentials")
    return names


def _spelt_out(word: Word) -> str | None:
    """None if only the shell can tell."""
    if not word.computed:
        return None if re.match(r"~[+\-\d]", word.text) else word.text
    if re.fullmatch(r"[<>]\(.*\)", word.text, re.DOTALL):  # A pipe, whose command is judged by itself.
        return ""
    if word.inherited and (known := _KNOWN_VARIABLE.match(word.text)):
        return ("~" if known[1] == "HOME" else ".") + word.text[known.end() :].strip('"')
    return None


def _names_in(text: str) -> set[str]:
    """A file's name may follow something, as in `--file=.env`, `-f.env`, `@.env` and `HEAD:.env`."""
    names = {text, text.rpartition(":")[2], text.partition("=")[2], text.rpartition("@")[2]}
    if options := _SHORT_OPTIONS.match(text):
        names |= {text[start:] for start in range(2, min(options.end(), 8) + 1)}
    return {name for name in names if name and "\0" not in name}


def _fits(name: str, pattern: str) -> bool:
    """As bash matches, or more widely: it reads brackets otherwise than Python does."""
    return fnmatchcase(name, re.sub(r"\[.*\]", "*", pattern)) and (name[0] != "." or pattern[0] == ".")


def _names_a_place(texts: Sequence[str]) -> bool:
    """Whether a search surely has an operand besides its pattern. An option's value is none."""
    operands = [
        text
        for before, text in itertools.pairwise(["", *texts])
        if not text.startswith("-") and (not before.startswith("-") or _TAKES_NO_VALUE.fullmatch(before))
    ]
    return len(operands) > 1


def _grep_filter(texts: Sequence[str]) -> Callable[[str], bool]:
    """Whether grep reads a file of some name, or enters a folder, whose name ends in a slash."""
    options = [found.groups() for text in texts if (found := re.fullmatch(r"--([\w-]+)=(.*)", text))]
    folders = [pattern for option, pattern in options if option == "exclude-dir"]
    rules = [(option == "include", each) for option, each in options if option in ("include", "exclude")]
    is_understood = "--" not in texts and sum(text.startswith("--inc") for text in texts) == sum(
        includes for includes, _ in rules
    )

    def is_read(name: str) -> bool:
        if not is_understood:
            return True
        if name.endswith("/"):
            return not any(fnmatchcase(name[:-1], pattern) for pattern in folders)
        # The last rule that matches decides. If none does, the first rule's opposite holds.
        matching = (includes for includes, pattern in reversed(rules) if fnmatchcase(name, pattern))
        return next(matching, not (rules and rules[0][0]))

    return is_read
