"""Parses bash, and splits a command line into the parts that it would run.

A part gets a doubt wherever the parse tree hides something: bash reads the text otherwise, or runs a value.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from pilothouse._gates.guard.parts import (
    MAX_COMMAND_CHARACTERS,
    MAX_PARTS,
    Part,
    TooLarge,
    Word,
    may_be_set,
    spell,
)
from pilothouse._gates.guard.programs import doubt_about, name_program, split_actions, unwrap

_MAX_DEPTH = 80
_NOT_FILES = ("/dev/null", "/dev/stdout", "/dev/stderr")

_UNPARSED = "cannot be parsed"

_BASH = Language(tree_sitter_bash.language())
_SUBSTITUTION = re.compile(r"`|\$[(\[]|\$\{(?!\w+\})")
_PLAIN_EXPANSION = re.compile(r"\$\{#?(\w+|[@*?#])(\[(\d+|[@*])\])?((:?[-+?]|[#%/^,]).*|:[\d: -]+)?\}", re.S)
_NUMBER_TESTS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")
_ONE_LINE = ("command", "file_redirect", "herestring_redirect", "declaration_command", "unset_command")
_REDIRECTING = ("redirected_statement", "heredoc_redirect", "process_substitution")
_SET_BY_THE_SHELL = re.compile(r"BASH.*|REPLY|OPTARG|MAPFILE|FUNCNAME|DIRSTACK")
_VARIABLE_OR_PATH_UNDER_IT = re.compile(r'"?\$\{?([A-Z][A-Z0-9_]+)\}?"?(/[\w./-]*)?"?')
_BRACE_EXPANSION = re.compile(r"\{.*(,|\.\.).*\}", re.DOTALL)


def split(command: str) -> list[Part]:
    """Each part once, in order. One with no command only opens a file. Raises TooLarge."""
    if len(command) > MAX_COMMAND_CHARACTERS:
        raise TooLarge(f"it is over {MAX_COMMAND_CHARACTERS} characters")
    parts: dict[Part, None] = {}
    for part in _script(command, has_input=False, depth=0):
        parts[part] = None
        if len(parts) > MAX_PARTS:
            raise TooLarge(f"it has over {MAX_PARTS} parts")
    return list(parts)


def _script(script: str, has_input: bool, depth: int) -> Iterator[Part]:
    root = _parse(script)
    if root.has_error or _has_odd_characters(script):
        yield Part(script, _UNPARSED)
    yield from _walk(root, script.encode(), has_input, depth)


def _walk(node: Node, script: bytes, has_input: bool, depth: int) -> Iterator[Part]:
    _check_depth(depth)
    if doubt := _doubt_about_syntax(node, script):
        yield Part(script.decode(), doubt)
    if node.type in _REDIRECTING:
        has_input = has_input or node.type != "redirected_statement" or _reads_input(node)
    # A script inside a word has offsets of its own, so its parts get those of the command around it.
    for part in _own_parts(node, has_input, depth):
        yield replace(part, span=(node.start_byte, node.end_byte))
    for child in node.children:
        has_input = has_input or child.type in ("|", "|&")
        if child.is_named:
            yield from _walk(child, script, has_input, depth + 1)


def _own_parts(node: Node, has_input: bool, depth: int) -> Iterator[Part]:
    match node.type:
        case "command":
            yield from _program(_words(node), has_input or _reads_input(node), depth)
        case "file_redirect":
            yield from _redirection(node)
        case "variable_assignment" | "for_statement":
            name = node.child_by_field_name("name") or node.child_by_field_name("variable")
            if name and not may_be_set(_source(name)):
                yield Part(_source(node), f"sets {_source(name)}, which can change what a program does")
        case "declaration_command" | "unset_command":
            if not all(map(_is_plain_declaration, node.named_children)):
                yield Part(_source(node), "changes variables in a way that the guard cannot follow")
        case "function_definition":
            yield Part(_source(node), "defines a function, which can take a program's name")
        case "test_command":
            yield Part("test " + _source(node).strip("[] "))
        case "redirected_statement" if _stray_words(node) and not _last_command(node):
            yield Part(_source(node), _UNPARSED)


def _program(words: Sequence[Word], has_input: bool, depth: int) -> Iterator[Part]:
    _check_depth(depth)
    if not words:
        return
    name, doubt = name_program(words[0])
    given = [name, *words[1:]]
    words, actions = split_actions(given)
    if wrapped := unwrap(words):
        doubt = doubt or wrapped.doubt
        if wrapped.through_shell:
            parts = list(_script(" ".join(word.text for word in wrapped.words), has_input, depth + 8))
        else:
            parts = list(_program(wrapped.words, has_input, depth + 8))
        parts = parts or [Part(spell(words), "wraps no command")]
        if wrapped.elsewhere:
            parts = [replace(part, elsewhere=True) for part in parts]
    else:
        parts = [Part(spell(words), doubt_about(words, has_input), tuple(words))]
    for action in actions:
        found = _program(action, has_input, depth + 8)
        parts.extend(replace(part, elsewhere=True) if Word("-execdir") in given else part for part in found)
    for part in parts:
        yield replace(part, doubt=part.doubt or doubt)


def _words(command: Node) -> list[Word]:
    nodes = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    nodes += _stray_words(command)
    outer = command.parent
    while outer and outer.type in ("redirected_statement", "pipeline", "list", "negated_command"):
        if outer.type == "redirected_statement" and _last_command(outer) == command:
            nodes += _stray_words(outer)
        outer = outer.parent
    nodes.sort(key=lambda node: node.start_byte)
    words: list[Word] = []
    for index, node in enumerate(nodes):
        word = _read_word(node)
        # The parser sometimes cuts one word in two.
        if index and nodes[index - 1].end_byte == node.start_byte:
            word = Word(words.pop().text + word.text, computed=True)
        words.append(word)
    return words


def _last_command(node: Node) -> Node | None:
    """The parser hangs a redirection on the whole list or pipeline that it ends."""
    match node.type:
        case "command":
            return node
        case "redirected_statement":
            body = node.child_by_field_name("body")
            return _last_command(body) if body else None
        case "pipeline" | "list" | "negated_command":
            return _last_command(node.children[-1])
    return None


def _stray_words(node: Node) -> list[Node]:
    """Arguments that follow a redirection, which the parser takes for a part of it."""
    words: list[Node] = []
    for child in node.children:
        if child.type == "file_redirect":
            closes = any(piece.type in (">&-", "<&-") for piece in child.children)
            words += child.children_by_field_name("destination")[0 if closes else 1 :]
        elif child.type == "heredoc_redirect":
            words += [*child.children_by_field_name("argument"), *_stray_words(child)]
    return words


def _reads_input(node: Node) -> bool:
    return any(child.type.endswith("_redirect") and "<" in _source(child)[:3] for child in node.children)


def _redirection(node: Node) -> Iterator[Part]:
    operator = next((child.type for child in node.children if not child.is_named), "")
    destination = node.child_by_field_name("destination")
    if destination is None or destination.type == "process_substitution" or operator.endswith("-"):
        return
    target = _read_word(destination)
    if target.text in _NOT_FILES or (operator in (">&", "<&") and re.fullmatch(r"\d+|-", target.text)):
        return
    if operator != "<":
        yield Part(f"{operator} {target}", "writes to a file")
    elif target.computed or target.text.startswith(("/dev/tcp/", "/dev/udp/")):
        yield Part(f"< {target}", "may open a connection")
    else:
        yield Part("", words=(Word("<"), target))


def _is_plain_declaration(node: Node) -> bool:
    return node.type == "variable_assignment" or (node.type == "variable_name" and may_be_set(_source(node)))


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise TooLarge("it is nested too deeply")


def _parse(script: str) -> Node:
    return Parser(_BASH).parse(script.encode()).root_node


def _has_odd_characters(script: str) -> bool:
    """The parser takes some of these for white space, and bash does not."""
    return not script.replace("\n", "").replace("\t", "").isprintable()


def _doubt_about_syntax(node: Node, script: bytes) -> str:
    if _is_misread(node, script):
        return _UNPARSED
    return "evaluates a variable, whose value could be code" if _evaluates_a_variable(node) else ""


def _is_misread(node: Node, script: bytes) -> bool:
    unescaped = re.sub(r"\\[^\n]", "", _source(node))
    match node.type:
        case "comment":
            before = script[: node.start_byte]
            return before[-1:] not in b" \t\n;" or before[-2:-1] == b"\\"
        case "word" | "regex" | "extglob_pattern":
            return bool(_SUBSTITUTION.search(unescaped) or re.search(r"\n|[<>]\(|;|&&", unescaped))
        case "string_content":
            return bool(_SUBSTITUTION.search(unescaped)) or "$\\\n" in unescaped
        case "string":
            return "$\\\n" in unescaped
        case "raw_string" | "ansi_c_string":
            # Within a quoted expansion, single quotes protect nothing.
            return _is_in_expansion(node) and bool(_SUBSTITUTION.search(unescaped))
        case "command_substitution":
            return _source(node).lstrip().startswith("`") and bool(re.search(r"[`\\#]", _source(node)[1:-1]))
        case "heredoc_redirect":
            return _is_heredoc_misread(node, script)
    if node.type not in (*_ONE_LINE, "redirected_statement"):
        return False
    gaps = [script[left.end_byte : right.start_byte] for left, right in itertools.pairwise(node.children)]
    # A continuation with no space beside it joins two words into one.
    return any(not re.fullmatch(rb"([ \t]+(\\\n[ \t]*)*|(\\\n[ \t]+)+)?", gap) for gap in gaps)


def _is_in_expansion(node: Node) -> bool:
    parent = node.parent
    return parent is not None and (parent.type == "expansion" or _is_in_expansion(parent))


def _is_heredoc_misread(node: Node, script: bytes) -> bool:
    pieces = {child.type: child for child in node.children}
    if not {"heredoc_start", "heredoc_body", "heredoc_end"} <= pieces.keys():
        return True
    start, body, end = pieces["heredoc_start"], pieces["heredoc_body"], pieces["heredoc_end"]
    marker = re.fullmatch(r"""(['"]?)(\w+)\1""", _source(start))
    if not marker:
        return True
    lines = script[start.end_byte :].decode().split("\n")[1:]
    parsed_lines = script[start.end_byte : end.end_byte].count(b"\n")
    ends = [(line.lstrip("\t") if "<<-" in pieces else line) == marker[2] for line in lines[:parsed_lines]]
    if ends != [False] * (parsed_lines - 1) + [True]:
        return True
    if marker[1]:
        return False
    unread = "\n".join(lines[:parsed_lines])
    for child in body.named_children:
        if child.type != "heredoc_content":
            unread = unread.replace(_source(child), "", 1)
    return bool(_SUBSTITUTION.search(unread)) or "\\\n" in unread


def _evaluates_a_variable(node: Node) -> bool:
    text = _source(node)
    match node.type:
        case "expansion":
            return not _PLAIN_EXPANSION.fullmatch(text.lstrip())
        case "arithmetic_expansion":
            return bool(re.search(r"[A-Za-z_$`]", text.lstrip()[1:]))
        case "compound_statement" | "command_substitution" if text.startswith(("((", "$((")):
            return bool(re.search(r"[A-Za-z_$`]", text[1:]))
        case "c_style_for_statement" | "array":
            return node.type != "array" or "[" in text
        case "test_command":
            words = text.split()
            compares = words[0] == "[[" and any(word in _NUMBER_TESTS for word in words)
            return compares or "-v" in words or bool(words[0] != "[[" and re.search(r"[<>]", text))
    return False


def _source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _read_word(node: Node) -> Word:
    text = _literal(node)
    if text is not None:
        return Word(text, is_pattern=_has_wildcard(node))
    match = _VARIABLE_OR_PATH_UNDER_IT.fullmatch(_source(node))
    inherited = bool(match and not may_be_set(match[1]) and not _SET_BY_THE_SHELL.fullmatch(match[1]))
    return Word(_source(node), computed=True, inherited=inherited)


def _has_wildcard(node: Node) -> bool:
    if node.type == "concatenation":
        return any(map(_has_wildcard, node.children))
    return node.type == "word" and bool(re.search(r"[*?\[]", _source(node)))


def _literal(node: Node) -> str | None:
    text = _source(node)
    match node.type:
        case "word" | "number" | "variable_name" if not node.named_children:
            # The parser keeps no place for an option that a pattern would complete from a file's name.
            return None if re.match(r"-[^=]*[*?\[]", text) else re.sub(r"\\(.)", r"\1", text)
        case "==" | "=~":
            return text
        case "raw_string":
            return text[1:-1]
        case "ansi_c_string":
            return _ansi_c(text[2:-1])
        case "string" if all(child.type == "string_content" for child in node.named_children):
            return re.sub(r'\\([$`"\\])|\\\n', r"\1", text[1:-1])
        case "concatenation" | "command_name":
            unquoted = "".join(_source(child) for child in node.children if child.type == "word")
            pieces = [piece for child in node.children if (piece := _literal(child)) is not None]
            if len(pieces) == node.child_count and not _BRACE_EXPANSION.search(unquoted):
                return "".join(pieces)
    return None


def _ansi_c(body: str) -> str | None:
    """Only the escapes that Python and bash read alike."""
    if not re.fullmatch(r"([ -\[\]-~]|\\([ntr\\'\"]|x[2-7][0-9a-fA-F]|1[0-7]{2}|0[4-7][0-7]))*", body):
        return None
    return body.encode().decode("unicode_escape")
