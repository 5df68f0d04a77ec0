"""Keeps a session's requests within the model's window, by summarising the start of its history."""
