"""A hotel's desk: a decision agent with dates and numbers."""

from datetime import date

from pilothouse import Action, ActionSpace, AgentConfig, Config, Parameter, tool


@tool
def book(room: str, arrive: date, nights: int) -> str:
    """Books a room."""
    return f"{arrive:%A %F}"


@tool
def move(code: str, day: date) -> None:
    """Moves a booking."""


ACTIONS = {
    "book": Action(
        description="Book a room",
        examples=["Book a double from June 3", "A single for 2 nights tomorrow", "I need a room"],
        parameters={
            "room": Parameter(choices=["single", "double"]),
            "arrive": Parameter(type="date", description="the day you arrive"),
            "nights": Parameter(type="integer", minimum=1, ask="How many nights?"),
        },
        handler=book,
        confirm="{{ summary }}?",
        reply="Booked from {{ result }}.",
    ),
    "move": Action(
        description="Move a booking to another day",
        examples=["Move H-1000 to Friday", "Change the date of my booking", "Postpone my stay"],
        parameters={
            "code": Parameter(pattern=r"H-\d{4}"),
            "day": Parameter(type="date", description="the new day", find=[r"\bto (.+)"]),
        },
        handler=move,
        reply="Moved.",
    ),
    "person": Action(description="Get a person", examples=["Get me a human"], reply="Someone will call you."),
}


def hotel(**keys):
    space = ActionSpace(actions=ACTIONS, fallback="person", **keys)
    return Config(agents={"desk": AgentConfig(decision=space, allow=["*"])})
