"""Has the judge read a message before an action with effects is taken for it."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from pilothouse.config._actions import NO_ACTION, ActionSpace
from pilothouse.v1 import events_pb2 as ev
from pilothouse_runner.agents.decision.understanding.english import split_clauses
from pilothouse_runner.agents.decision.understanding.intents import MAX_CLAUSES, Intent, is_sure
from pilothouse_runner.agents.decision.understanding.state import Classifier

# The least probability that the text asks for the head's choice, and for an action that it did not choose.
ASKED, CLEARLY_ASKED = 0.5, 0.7
# The least probability, by the head, of an action that may take the place of its choice.
PLAUSIBLE = 0.15
MOST_ALTERNATIVES = 2
# From the first on, an action without effects gives way only to one that has the second in some clause.
SETTLED, LIKELY = 0.75, 0.5


async def as_requested(
    space: ActionSpace, intent: Intent, classifier: Classifier, declined: Collection[str] = ()
) -> Intent:
    """The intent itself, another that the text really has, or the same with a reason not to take it."""
    if intent.doubt or not intent.action or intent.action == space.decline:
        return intent
    effects, sure = classifier.effects - {space.fallback}, is_sure(space, intent)
    if sure and intent.action in effects:
        asked = await classifier.asks_for(intent.text, intent.action)
        if asked is None or asked >= ASKED:
            return intent
        intent = replace(intent, doubt=ev.FALLBACK_REASON_NO_REQUEST)
    elif sure and intent.action == space.fallback:
        return intent
    shares, *by_clause = await classifier.actions([intent.text, *_asking_clauses(intent.text)])
    # In "The price is fine. Set aside a van", the head goes by the price.
    likeliest = {name: max(each.get(name, 0) for each in (shares, *by_clause)) for name in effects}
    least = LIKELY if not intent.doubt and sure and intent.confidence >= SETTLED else PLAUSIBLE
    # The head alone would not have taken these, so they need a yes or an approval. An action's own
    # threshold marks it as one not to guess at.
    others = [
        name
        for name in sorted(effects - {*declined}, key=lambda name: (-likeliest[name], name))
        if likeliest[name] >= least
        and space.actions[name].confirm is not False
        and (space.actions[name].threshold is None or name == intent.action)
        and not (sure and name == intent.action)
    ]
    for name in others[:MOST_ALTERNATIVES]:
        other = Intent(intent.text, name, await classifier.asks_for(intent.text, name) or 0)
        if other.confidence >= CLEARLY_ASKED and is_sure(space, other):
            return other
    return (
        _without_effects(space, intent, shares, {*classifier.effects, *declined}) if intent.doubt else intent
    )


def _asking_clauses(text: str) -> list[str]:
    clauses = split_clauses(text)
    if not 1 < len(clauses) <= MAX_CLAUSES:
        return []
    return [each.words for each in clauses if each.asks and not each.declines]


def _without_effects(
    space: ActionSpace, intent: Intent, shares: Mapping[str, float], ruled_out: Collection[str]
) -> Intent:
    """What is no request to book may be a question about the price."""
    left = {name: share for name, share in shares.items() if name not in ruled_out}
    best = max(sorted(left), key=left.__getitem__, default=NO_ACTION)
    if best in (NO_ACTION, space.decline) or left[best] < PLAUSIBLE:
        return intent
    other = Intent(intent.text, best, left[best] / sum(left.values()))
    return other if is_sure(space, other) else intent
