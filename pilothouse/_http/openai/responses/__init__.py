"""The Responses API. It stores nothing of its own: a response is a stretch of a session's log."""
