"""The desks' tools. They keep nothing: the log shows which of them ran."""

from pilothouse import tool


@tool(read_only=True)
def show_appointment(appointment: str) -> str:
    """Looks an appointment up."""
    return f"{appointment} is with Dr Patel, at 10."


@tool(read_only=True)
def show_balance() -> str:
    """Looks the line's balance up."""
    return "You have 3 GB and 4.50 of credit."


@tool(read_only=True)
def show_reservation(reservation: str) -> str:
    """Looks a reservation up."""
    return f"{reservation} is a compact, for 3 days."


@tool
def book_appointment(treatment: str, date: str) -> None:
    """Books an appointment."""


@tool
def move_appointment(appointment: str, date: str) -> None:
    """Moves an appointment."""


@tool
def cancel_appointment(appointment: str) -> None:
    """Cancels an appointment."""


@tool
def change_plan(plan: str) -> None:
    """Changes the line's plan."""


@tool
def add_data(gigabytes: int) -> None:
    """Adds data to the line."""


@tool
def block_sim() -> None:
    """Blocks the line's SIM card."""


@tool
def close_account() -> None:
    """Ends the contract."""


@tool
def reserve_car(car: str, date: str, days: int) -> None:
    """Reserves a car."""


@tool
def extend_reservation(reservation: str, days: int) -> None:
    """Makes a reservation longer."""


@tool
def cancel_reservation(reservation: str) -> None:
    """Cancels a reservation."""


@tool
def book_room(room: str, date: str, nights: int) -> None:
    """Books a room."""


@tool
def move_booking(booking: str, date: str) -> None:
    """Moves a booking."""


@tool
def cancel_booking(booking: str) -> None:
    """Cancels a booking."""
