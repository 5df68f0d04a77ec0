"""What the chat protocols share: storing what a request brings, and following the turn that answers it."""
