"""The English that the rules know: phrases, and how a message splits into clauses that ask or decline.

None of it is about any one kind of business.
"""

import re
from dataclasses import dataclass, replace
from itertools import islice

_DONT = r"(?:don't|do not)"
_ADVERB = r"(?:(?:really|actually|even|just|ever|definitely|certainly|still|absolutely|honestly|also) )*"
_I = rf"(?:(?:i|we)(?:'m|'re| am| are| was)? )?{_ADVERB}"
_WANT = r"(?:want|wanna|need|wish|require)"
_FILLER = r"(?:(?:hm+|um+|uh+|erm?|oh|ah|ok|okay|sure|all right|alright)\b\W*)"
ANOTHER = r"(?:other|another|different|second|new|next|previous|wrong)"
ORDINALS = {
    "first": 0, "1st": 0, "former": 0, "second": 1, "2nd": 1, "third": 2, "3rd": 2, "fourth": 3, "4th": 3,
    "last": -1, "latter": -1,
}  # fmt: skip

# What is declined is another thing than what was asked for.
ELSEWHERE = re.compile(r"\d|\b(?:an)?other\b|\b(?:old|previous|current|original|there|else|rest)\b", re.I)

MAX_READ_LENGTH = 8000
MAX_DECLINES = 8


def _phrase(pattern: str) -> re.Pattern[str]:
    # An apostrophe may be curly or missing, and a space may be several.
    return re.compile(pattern.replace("'", "['\u2019\u2018\u02bc`\u00b4]?").replace(" ", r"\s+"), re.I)


# Between clauses. A stop inside a token, as in 12.50, is none.
BOUNDARY = _phrase(
    r"[.!?;,:\u2026]+(?=\s|$)|[!?;,](?=[a-z]{2})|\n|\s[-\u2013&+]+\s|[\u2014()]"
    r"|\b(?:and|(?<!anything\s)but|then|plus|so|because|although|though|however|after that|afterwards)\b"
    r"|\b(?=(?:instead of|rather than|without (?!ask|tell|know|warn)\w+ing|never\s?mind)\b)"
    r"|(?<!\bis)(?<!.s)\s(?=no need\b)"
    rf"|(?<!\bi)(?<!\bwe)(?<!.ll)(?<!\bcan)(?<!\byou)\s(?=(?:just|also) (?!{_DONT})\w)"
    rf"|\s(?=(?:i|please|pls) {_DONT}\b|i just (?:want|need)|(?<!\wat\s)i'd like\b)"
    r"|(?<!how)(?<!why)(?<!when)(?<!what)(?<!where)\s(?=(?:can|could) you\b)"
)
# What may come before the first word that matters.
PREAMBLE = _phrase(
    r"(?:\W*\b(?:please|pls|plz|kindly|ok|okay|oh(?: no)?|well|um+|hi|hiya|hello|hey|actually"
    r"|just|also|now|first"
    r"|wait|(?:hang|hold) on(?! to)|by the way|separately"
    r"|second|next|finally|lastly|sorry|btw|yes|yeah|definitely|absolutely|whatever you do|for now)\b)*\W*"
)
COURTESY = _phrase(
    r"(?:thanks?(?: you)?(?: (?:so|very) much| a lot| anyway| in advance)?|thx|cheers|no|nope"
    r"|good (?:morning|afternoon|evening)|there"
    r"|dear(?: \w+){0,3}|(?:a few|two|three|2|3) (?:things|questions)"
    r"|(?:it|that)(?:'s| is) (?:fine|ok|okay|all right)|)\W*"
)
# Takes back what came before it.
RETRACTION = _phrase(
    rf"(?:no,? )*(?:never\s?mind(?: that| it)?|nvm|(?:forget|scratch|ignore|disregard) (?:about )?(?:it|that)"
    rf"|{_DONT}(?: bother| do (?:it|that|this)| go ahead)?|no need"
    r"|(?:(?:i|we)(?:'ve| have)? )?(?:changed my mind|thought better of it|decided (?:against it|not to)))"
    r"(?: please| then| yet| after all| now)*\W*"
)
SECOND_THOUGHTS = _phrase(r"changed my mind")
# These end a question, but alone may be a request.
REFUSAL = _phrase(
    r"(?:no+|nope|nah|(?:cancel|stop|leave|skip)(?: it| that)?|not now)\W*(?:thanks?(?: you)?)?\W*"
)
FILLER = _phrase(rf"\W*{_FILLER}{{1,4}}")
PAUSE = _phrase(
    rf"\W*{_FILLER}{{0,4}}(?:(?:hold|hang) on|wait|bear with|brb|let me (?:check|look|find|see|think)"
    r"|(?:just |give me )?(?:a|one) (?:sec|second|moment|minute))\b"
)
NO_IDEA = _phrase(rf"{_I}(?:{_DONT} (?:know|have|remember)|can't (?:find|remember)|not sure|no idea|dunno)\b")

REMINDS = _phrase(rf"\b{_DONT} (?:forget|hesitate) to ")
# Each is followed by what is declined. An order always declines.
FORBIDS = _phrase(
    rf"(?:{_DONT}|never(?! \w+ed\b| got| mind| heard| had| came| saw| made)"
    r"|(?:can|could|would) you (?:please )?not|you (?:should|must|need)(?:n't| not)"
    rf"|you {_DONT} (?:need|have) to|make sure (?:that )?you {_DONT}|let's not"
    r"|under no circumstances(?: should you)?|refrain from|hold off(?: on)?|spare (?:me|us)"
    r"|(?:there(?:'s| is) )?no (?:need(?: to| for)?|(?:call|reason) (?:to|for))"
    r"|(?:i|we)(?:'d| would)? (?:rather|prefer)(?: that)?(?: you)? (?:not|didn't|did not|don't)(?: to)?) "
    rf"{_ADVERB}(?!(?:forget|hesitate|know|understand|see|have|think|recogni[sz]e|remember"
    r"|recall|like|get why"
    rf"|care|mean|mind|believe|seem|{_WANT})\b)(?:you dare |bother (?:with )?|worry about )?"
)
# These may be part of a request, as in "I don't want this coat".
DISCLAIMS = _phrase(
    rf"(?:{_I}(?:{_DONT}|no longer|won't|will not|never|{_DONT} think i) {_ADVERB}(?:{_WANT}|be needing)"
    rf"|{_I}not {_ADVERB}(?:asking|looking|trying|requesting|after|interested in|here|ready"
    r"|wanting|seeking|going)"
    rf"|{_I}(?:didn't|did not|never) (?:ask(?:ed)?|request(?:ed)?)|{_I}decided (?:not|against)"
    r"|(?:i(?:'ve| have)? )?changed my mind (?:about|on)|never\s?mind(?: about)?|forget(?: about)?|skip|scrap"
    r"|ignore|disregard|(?:this|that|it)(?: is|'s)(?:n't| not) about|anything but"
    r"|instead of|rather than|without(?= \w+ing)|not(?= (?:an?|the|to|for) )|no(?! (?:one|idea"
    r"|i|my|it|more|other|further)\b))"
    r" (?:for |you to |to )?"
)
# The same, with what is declined in the middle or first.
DISCLAIMS_AFTER = _phrase(
    r"(?:leave|keep) (.+?) (?:alone|as is|as it is|the same|unchanged|the way it is|untouched)\b"
    r"|(.+?) (?:(?:is|are)(?:n't| not| no longer)|won't be|not) (?:needed|necessary|required|what i want)"
    rf"|(.+?) (?:(?:doesn't|does not|{_DONT}) need|(?:should|must)(?:n't| not) be (?=\w+ed\b))"
)
CONDITION = _phrase(r" (?:until|unless|before|while) ")
ALTERNATIVE = _phrase(r" n?or ")
# As in "do not, whatever happens, send it".
ASIDE = _phrase(r"(?:(?<=do\snot)|(?<=don.t)),[^,.!?]{1,30},")
# A thing that the user has, and so no action.
POINTS = _phrase(r"(?:keep |have )?(?:it|them|this|these|those|that)\b(?! (?:\w+ed|sent|done|going|to)\b)")
# Cheap enough for a whole long message.
MAY_DECLINE = _phrase(rf"\b(?:{_DONT}|no need|no longer|never\s?mind|not asking)\b[^.!?\n]{{0,200}}")

BUT_KEEP = _phrase(r"^\W*but (?:please )?(?:keep|leave) (?:the|my|our)\b")
AND = _phrase(r"\band\b|[&+]")
ADDS = _phrase(
    r"\b(?:also|then|plus|as well|after that|afterwards?|additionally|separately|secondly|by the way|btw"
    r"|(?:another|one more|other|second) (?:thing|question)|while you(?:'re| are)|once (?:that|you)|too\W*$)"
)
WISHES = _phrase(
    r"(?:i|we)(?:'d|'ll| would| will)? (?:\w+ ){0,2}?(?:want|wanna|need|like|love|wish|have to"
    r"|must|demand|expect)\b"
    r"|i(?:'m| am) asking\b|need\b|you (?:can|may|should)\b"
)
STATES = _phrase(
    r"(?:i|i'm|i've|i'd|i'll|we|it|it's|they|he|she|you|my|our|your|the|an?|this|that|that's"
    r"|these|those|there"
    r"|there's|some\w*|no\w*|every\w*|if|since|as|after|before|in|on|at|for|to|from|with|about|of|still|not"
    r"|never|other|which|one|two|all|got|saw|found|had|paid|bought|sent|\w+ed|\w{3,}ing|\w*\d\w*)\b"
)

# Just before a value.
NEGATES = _phrase(
    r"(?:\bnot|\bisn't|\bwasn't|\binstead of|\brather than|\bexcept|\bother than|\bignore"
    r"|\bwithout|\bno(?= \w))"
    r"(?: (?!but\b|sure\b|\w+ed\b)[a-z]+){0,2}\s*#?$"
)
# As in "no onions". Before an identifier it may be short for "number".
NEGATES_WORD = _phrase(r"\bno $")
# Around a value that tells how things stand, or what will not do, and so is not the one that is wanted.
_SAME_CLAUSE = (
    r"(?: (?!(?:and|but|so|to|until|till|before|instead|please|need|want|can|could)\b)[^\s,.;:!?]+)"
)
BACKGROUND_BEFORE = _phrase(
    r"\b(?:(?:can't|cannot|can no longer|won't|(?:unable|not able|won't be able) to)"
    r" (?:make|do|come|attend|manage)"
    r"|(?:i|we)(?:'m|'re| am| are) (?:(?:currently|still|now) )?(?:away|busy|working)"
    r"|(?:i|we|'ve|have|already) (?:used|gone through|went through)|last time"
    rf"){_SAME_CLAUSE}{{0,3}} $"
)
BACKGROUND_AFTER = _phrase(
    rf"{_SAME_CLAUSE}{{0,2}}?(?:(?:'s| is| are| was) (?:no good|too \w+|not (?:enough|possible|convenient))"
    r"| (?:isn't|wasn't) (?:enough|possible|convenient)| (?:doesn't|does not|won't|no longer) (?:work|suit)"
    r"| (?:was|got|has been) (?:cancell?ed|called off)"
    r"| (?:left|remaining)(?=\W*$|\s*[,.;!]| (?:and|so|on)\b))"
)
# The same for one of a list of choices.
LEAVES = _phrase(
    r"\b(?:(?:i|we)(?:'m|'re| am| are|'ve been| have been) (?:\w+ )?on|off) (?:the |my |your )?$"
)
FROM = _phrase(r"\bfrom (?:the |my |an? )?$")
TO = _phrase(r"(?: \w+)? to\b")
CORRECTS = _phrase(r"\b(?:i meant?|make (?:it|that)|correction|no wait|scratch that)\b")
UNIT = _phrase(r"\s*(?:%|(?:day|week|month|year|hour|minute|time|dollar|euro|pound|buck)s?\b)")
LEAD_IN = _phrase(
    r"(?:(?:sure|ok|okay|yes|yeah|oh|sorry)\b\W+)*(?:(?:it|that)(?:'s| is| should be"
    r"| would be) |use |make it )?"
)
SIGN_OFF = _phrase(r"(?:[\s,.]{1,3}(?:please|thanks|thank you|instead))*[\s.,!?]{0,9}$")
_SMALL_WORDS = _phrase(
    r"the|and|for|with|that|this|their|its|has|was|are|not|user|customer|wants?|asks?|get|an?y"
)


def stems(text: str) -> set[str]:
    """Rough enough that `change` and `changing` are one."""
    words = re.findall(r"[^\W\d_]{3,}", text.lower())
    return {re.sub(r"(?<=...)(?:ing|ed|es|e|s)$", "", w)[:5] for w in words if not _SMALL_WORDS.fullmatch(w)}


@dataclass(frozen=True)
class Clause:
    start: int
    end: int
    # Without a preamble such as "oh, please".
    words: str
    # What stands between it and the clause before.
    joint: str
    # What it says not to do, if that turns out to be an action.
    declines: tuple[str, ...] = ()
    # It is an order not to, and cannot be read as a request.
    forbids: bool = False

    @property
    def retracts(self) -> bool:
        # As in "A refund? No thanks."
        turns_down = "?" in self.joint and REFUSAL.fullmatch(self.words)
        return bool(turns_down or RETRACTION.fullmatch(self.words))

    @property
    def limits(self) -> bool:
        """As "but keep the room" does, which says how far the request before it goes."""
        return bool(BUT_KEEP.search(f"{self.joint} {self.words}"))

    @property
    def is_courtesy(self) -> bool:
        return bool(COURTESY.fullmatch(self.words))

    @property
    def asks(self) -> bool:
        """It is a wish, a question or an order, and not a statement."""
        return not self.is_courtesy and bool(WISHES.match(self.words) or not STATES.match(self.words))


def abridge(message: str) -> str:
    """Of a long message: its start, its end, and what may decline something in between."""
    if len(message) <= MAX_READ_LENGTH:
        return message
    half = MAX_READ_LENGTH // 2
    # A token that is cut short could pass for a value.
    start, end = message[:half].rpartition(" ")[0], message[-half:].partition(" ")[2]
    found = MAY_DECLINE.finditer(message, len(start), len(message) - len(end))
    declines = dict.fromkeys(each[0] for each in found)
    return "\n".join([start, *islice(declines, MAX_DECLINES + 1), end])


def split_clauses(message: str) -> list[Clause]:
    text = ASIDE.sub(lambda aside: " " * len(aside[0]), message)
    clauses: list[Clause] = []
    start = 0
    for stop, resume in [*(each.span() for each in BOUNDARY.finditer(text)), (len(text), len(text))]:
        preamble = PREAMBLE.match(text, start, stop)
        first = preamble.end() if preamble else start
        if words := text[first:stop].strip():
            joint = text[clauses[-1].end if clauses else 0 : first]
            clauses.append(_with_declines(Clause(start, stop, words, joint)))
        start = resume
    return clauses


def _with_declines(clause: Clause) -> Clause:
    words = clause.words
    if clause.retracts or clause.is_courtesy:
        return clause
    forbids = FORBIDS.match(words)
    if opening := forbids or DISCLAIMS.match(words):
        declined = words[opening.end() :]
    elif around := DISCLAIMS_AFTER.match(words[:200]):
        declined = next(group for group in around.groups() if group)
    else:
        return clause
    declined = CONDITION.split(declined)[0]
    return replace(clause, declines=tuple(ALTERNATIVE.split(declined)), forbids=bool(forbids))
