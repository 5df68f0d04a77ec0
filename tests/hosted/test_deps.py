"""A change to the dependencies lasts, and never takes the place of something that the application shares."""

import sqlite3
from dataclasses import dataclass, field
from datetime import date

import pytest
from pydantic import BaseModel

from pilothouse import SessionContext
from pilothouse._hosted.deps import Dependencies
from pilothouse.config._declarations import deps_callback

CONTEXT = SessionContext("ses_1", "support", user="ann")


async def after(function, *changes):
    """The dependencies as a later call gets them. Each change is made in another process."""
    state = {}
    for change in changes:
        dependencies = Dependencies(deps_callback(function))
        async with dependencies.made(CONTEXT, state, {}) as made:
            change(made.deps)
            state |= await dependencies.changes(made)
    async with Dependencies(deps_callback(function)).made(CONTEXT, state, {}) as made:
        return made.deps, state


class Seat(BaseModel):
    row: int
    day: date


@dataclass(frozen=True)
class Frozen:
    seats: list[Seat] = field(default_factory=list)


class Booking(BaseModel):
    seat: Seat | None = None


class Plain:
    def __init__(self):
        self.day, self.rows = date(2027, 1, 1), None


SEAT = Seat(row=12, day=date(2027, 6, 8))


async def test_a_changed_field_comes_back_in_its_own_type():
    frozen, _ = await after(lambda: Frozen(), *[lambda deps: deps.seats.append(SEAT)] * 2)
    booking, _ = await after(lambda: Booking(), lambda deps: setattr(deps, "seat", SEAT))
    plain, _ = await after(lambda: Plain(), lambda deps: vars(deps).update(day=SEAT.day, added=[1]))
    mapping, _ = await after(
        lambda: {"a": 1, "b": 2}, lambda deps: deps.update(c=None), lambda deps: deps.pop("a")
    )

    assert (frozen.seats, booking.seat) == ([SEAT, SEAT], SEAT)
    assert vars(plain) == {"day": SEAT.day, "rows": None, "added": [1]}
    assert mapping == {"b": 2, "c": None}


async def test_a_change_can_be_taken_back():
    deps, _ = await after(lambda: {"n": 1}, lambda deps: deps.update(n=2), lambda deps: deps.update(n=1))

    assert deps == {"n": 1}


@pytest.mark.parametrize("wrap", [lambda shared: shared, lambda shared: {"db": {"rows": shared["rows"]}}])
async def test_what_is_shared_is_neither_logged_nor_replaced(wrap):
    shared = {"rows": []}

    def pay(deps):
        deps.get("db", deps)["rows"].append("paid")

    _, state = await after(lambda: wrap(shared), pay, pay)

    assert (shared, state) == ({"rows": ["paid", "paid"]}, {})


async def test_a_function_that_gives_a_newer_value_wins():
    database = {"balance": 100}

    def spend(deps):
        deps["balance"] -= 30
        database["balance"] = 500

    deps, _ = await after(lambda: dict(database), spend)

    assert deps == {"balance": 500}


async def test_a_cursor_is_not_read():
    def make():
        return {"rows": [sqlite3.connect(":memory:", check_same_thread=False).execute("SELECT 7")]}

    deps, _ = await after(make)

    assert deps["rows"][0].fetchall() == [(7,)]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_generator_is_closed_and_sees_an_error(is_async):
    seen = []

    def plain(context):
        try:
            yield context.user
        except KeyError:
            seen.append("rolled back")
            raise

    async def awaited(context):
        try:
            yield context.user
        except KeyError:
            seen.append("rolled back")
            raise

    with pytest.raises(KeyError):
        async with Dependencies(deps_callback(awaited if is_async else plain)).made(CONTEXT, {}, {}) as made:
            raise KeyError(seen.append(made.deps))

    assert seen == ["ann", "rolled back"]


async def test_what_is_shared_for_one_user_does_not_cost_another_their_notes():
    guest = {"notes": []}
    dependencies = Dependencies(deps_callback(lambda context: {"notes": []} if context.user else guest))
    changes = []

    for context in (SessionContext("ses_2", "support"), CONTEXT):
        async with dependencies.made(context, {}, {}) as made:
            made.deps["notes"].append("seen")
            changes.append([*await dependencies.changes(made)])

    assert changes == [[], ["deps.notes"]]
