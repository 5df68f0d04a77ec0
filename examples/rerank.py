"""Puts passages in order for a question, and gives the model only the best of them."""

import sys
from pathlib import Path

from pilothouse import Client

KEEP = 2

question, document = sys.argv[1], Path(sys.argv[2])
passages = [passage.strip() for passage in document.read_text("utf-8").split("\n\n") if passage.strip()]

with Client.embedded() as client:
    # One choice ranks up to 255 passages, and the judge caches each one's vector.
    options = {str(number): passage for number, passage in enumerate(passages)}
    ranking = {"type": "choice", "instructions": "Which passage answers the question?", "criteria": options}
    probabilities = client.decide(question, {"best": ranking})["best"]["probabilities"]
    best = sorted(options, key=probabilities.get, reverse=True)[:KEEP]

    session = client.create_session()
    for name in best:
        print(f"{probabilities[name]:.2f}  {options[name]}")
        client.inject(session, options[name])
    turn = client.run(question, session_id=session)
    print(turn.answer or f"The turn stopped: {turn.failure.message or turn.reason}")
