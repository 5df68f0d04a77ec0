"""What every system does in the reference turn. The peers import this, so it needs nothing installed."""

MESSAGE = ("The quick brown fox jumps over the lazy dog. " * 23)[:1000]
CALLS = 2
