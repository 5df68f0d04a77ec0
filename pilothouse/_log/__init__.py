"""Pure folds over a session's events. Nothing here reads a clock, a socket or a database.

- `events`: helpers for single events, and their JSON form.
- `history`: the fold into what a model sees, with `conversation` (its messages) and `dialogue` (a decision
  agent's state).
- `approvals`: edited arguments and parked calls.
- `requests`: every model request, rebuilt from the log.
- `settings`: those that a request brings for the model.
- `transcript`: the fold into what a person sees.
"""
