"""The names of the JetStream stream of committed events."""

STREAM = "PILOTHOUSE_EVENTS"
# A session's id follows it.
SUBJECT_PREFIX = "pilothouse.events."
SUBJECTS = SUBJECT_PREFIX + "*"
