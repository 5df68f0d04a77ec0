"""The built-in support agent's actions, their parameters and their replies."""

from importlib.resources import files

from pilothouse.config._actions import Action, ActionSpace, Parameter


def _examples(name: str) -> list[str]:
    return (
        (files("pilothouse._launcher.support") / "examples" / f"{name}.txt").read_text("utf-8").splitlines()
    )


# A wrong change costs more than a needless transfer.
_CHANGE_THRESHOLD = 0.7

_ORDER = Parameter(
    description="the order number",
    pattern=r"\d{10}",
    ask=(
        "{% if candidates %}Which order do you mean: {{ candidates | join(' or ') }}?"
        "{% elif invalid %}That is not an order number, which has exactly 10 digits. What is yours?"
        "{% else %}What is the order number? It has 10 digits.{% endif %}"
    ),
)

# From a house number, or a word such as "Flat", to the end of the sentence. "St." ends none.
_STREET = (
    r"((?:(?:flat|apt\.?|apartment|unit|suite|p\.?o\.? box) )?\d{1,5}[a-z]?,? "
    r"(?!(?:day|week|month|hour)s?\b).+?)"
    r"(?=,? (?:please|instead|thanks|thank you|for (?:my )?order|on order|because|not|rather than)\b"
    r"|,? (?:(?:last|next|this) (?:week|month|year)|yesterday|from now on)\b"
    r"|,? (?:and|but|so) (?-i:[a-z]|I\b)|,? (?:for |order )#?\d{10}|[!?;\n]|\.?\s*$"
    r"|(?<!\b(?:st|rd|ave|dr|apt|blvd|ln|no|[nsew]))\.\s)"
)
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
# Marks of a sentence, a date or a time. "15 March Road" and "4 Friday Street" have none.
_NOT_IN_AN_ADDRESS = (
    r"(?i:\b(?:(?:i|we|you|he|she|they|it)['\u2019](?:ll|m|re|ve|d)|(?:do|does|did|wo|ca|have|is)n['\u2019]t"
    r"|(?:i|we|you|he|she|they) (?:will|am|are|is|can|have|need|should|might|may|know|move|get|think|want)"
    r"|(?:ask|tell|give|call|ring|text|email|let|remind) (?:me|you|us)|not (?:yet|sure|until|before)"
    r"|(?:next|this) (?:week|month|year)|(?:\d+|a few) (?:minute|hour|day|week|month)s"
    r"|\d{1,2}(?::\d\d)? ?[ap]m(?=\W*$)|\d{1,2}[/.]\d{1,2}[/.]\d{2,4}"
    rf"|(?:\d\d?(?:st|nd|rd|th)? (?:of )?{_MONTH}|{_MONTH} \d\d?(?:st|nd|rd|th)?)(?=(?:,? \d{{4}})?\W*$)"
    r"|(?:on|by|after|until|before) the \d\d?(?:st|nd|rd|th)(?=\W*$))\b)"
    # Only in lower case, since a name may hold any word.
    r"|\b(?:my|our|your|his|her|their|it|is|was|has|have|will|should|would|not|but|yet|maybe|probably|sorry"
    r"|tomorrow|tonight|later|soon|until|latest|earliest)\b"
)
_KIND_OF_STREET = (
    r"(?i:\b(?:road|rd|street|st|lane|ln|avenue|ave|drive|close|court|square|terrace|crescent|boulevard|blvd"
    r"|highway|box|rue|calle|via|rua)\b|\w(?:stra(?:ße|sse|at)|weg|platz|gatan|vej)\b)"
)
_NOT_A_NAME = rf"(?i:{_MONTH}|of|or|past|more|[ap]m|(?:sec|second|min|minute|hour|day|week|month|year)s?)\b"
_HOUSE_NUMBER = r"\d[\d/-]{0,7}[A-Za-z]?"
# No list of words tells every sentence, so an address must also have one of these shapes.
_LIKE_AN_ADDRESS = "|".join(
    [
        rf".*{_KIND_OF_STREET}",
        # 12 Broadway, or Flat 2, 12 Broadway
        rf"(?:.*[,\n] ?|(?i:flat|apt|apartment|unit|suite|no)\.? )?{_HOUSE_NUMBER},? "
        rf"(?!{_NOT_A_NAME})\p{{L}}",
        # Damrak 12, Amsterdam
        rf".*\p{{L}} {_HOUSE_NUMBER}[,\n ] ?(?:\d{{4,5}} \p{{L}}|(?!{_NOT_A_NAME})\p{{Lu}}\p{{Ll}})",
        # A British or American postcode.
        r".*\b(?:(?i:[a-z]{1,2}\d[a-z\d]? ?\d[a-z]{2})|[A-Z]{2} \d{5})\b",
        # The Old Rectory, Stow on the Wold
        r"\p{Lu}\S* [^,\n]*\p{Lu}[^,\n]*[,\n] ?\p{Lu}",
    ]
)
_ADDRESS = Parameter(
    description="the new delivery address",
    find=[
        r"(?i)(?<!\bnot |\b(?:went|sent|going|old address) )(?:\b(?:to|should be|now at|live at)"
        rf"|(?:new|correct|right) (?:\w+ )?(?:address|one)(?: is|:)):? {_STREET}",
        rf"(?i)^(?:i|we)(?: am| are|['\u2019](?:m|re)) at {_STREET}\W*$",
    ],
    # Two words or more, with a number or a comma.
    pattern=rf"(?s)(?!.*(?:{_NOT_IN_AN_ADDRESS}))(?={_LIKE_AN_ADDRESS})(?=.*[0-9,\n])[^?]+\s[^?]+",
    min_length=6,
    max_length=200,
    remember=False,
    ask=(
        "{% if candidates %}Which address do you mean: {{ candidates | join(' or ') }}?"
        "{% elif invalid %}I need the whole address, with its number, street and town. What is it?"
        "{% else %}What is the new delivery address?{% endif %}"
    ),
)

ACTION_SPACE = ActionSpace(
    fallback="transfer_human",
    decline="decline",
    declined_reply="All right, I'll leave things as they are. What else can I do for you?",
    repeat_reply="I have done this before in our chat, and this is a new request.",
    off_topic=_examples("off_topic"),
    actions={
        "query_order": Action(
            description="Look up or track an order: its status, where it is and when it will arrive",
            examples=_examples("query_order"),
            parameters={"order": _ORDER},
            handler="query_order",
            reply=(
                "Order {{ result.order }} is {{ result.status }}. Items: {{ result['items'] | join(', ') }}. "
                "Total: {{ result.total }}. Delivery address: {{ result.address }}."
            ),
            error_reply="{{ error }}",
        ),
        "modify_address": Action(
            description="Change or update the delivery address of an order, or redirect it",
            examples=_examples("modify_address"),
            parameters={"order": _ORDER, "address": _ADDRESS},
            handler="modify_address",
            confirm=(
                "Shall I send order {{ order }} to {{ address }}?"
                "{% if unclear %} Please say yes or no.{% endif %}"
            ),
            threshold=_CHANGE_THRESHOLD,
            reply="Order {{ result.order }} will now go to {{ result.address }}.",
            error_reply="{{ error }}",
            denied_reply="The new address for order {{ order }} was not approved, so I have not changed it.",
        ),
        "initiate_refund": Action(
            description="Refund an order: return it, reimburse it, give the money back",
            examples=_examples("initiate_refund"),
            parameters={"order": _ORDER},
            handler="initiate_refund",
            threshold=_CHANGE_THRESHOLD,
            reply=(
                "I have refunded {{ result.amount }} for order {{ result.order }}. "
                "Your reference is {{ result.refund_id }}."
            ),
            error_reply="{{ error }}",
            denied_reply="The refund of order {{ order }} was not approved, so I have not made it.",
        ),
        "transfer_human": Action(
            description="Speak or talk to a person: a human agent, representative or manager",
            examples=_examples("transfer_human"),
            parameters={
                "message": Parameter(
                    description="what the customer said", source="message", min_length=0, max_length=2000
                )
            },
            handler="transfer_human",
            # A ticket only passes the message on.
            confirm=False,
            reply=(
                "{% if fallback_reason %}I can't help with that myself, so I have passed it to a person."
                "{% else %}I have passed you to a person.{% endif %} Your ticket is {{ result.ticket }}."
            ),
        ),
        "end_conversation": Action(
            description="Say goodbye, and end or close the chat",
            examples=_examples("end_conversation"),
            handler="end_conversation",
            confirm=False,
            reply="Thank you for getting in touch. Goodbye!",
        ),
        "decline": Action(description="Say that something is not to be done", examples=_examples("decline")),
        "greet": Action(
            description="Say hello, or ask what this assistant can do",
            examples=_examples("greet"),
            reply=(
                "Hello! I can look up an order, change its delivery address, refund it, or pass you to a "
                'person. Try "Where is order 1234567890?"'
            ),
        ),
    },
)
