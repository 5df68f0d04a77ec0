"""What the HTTP protocols share: the connection, the timers, event streams and failures."""
