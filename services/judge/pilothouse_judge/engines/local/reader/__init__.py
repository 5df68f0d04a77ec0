"""The reader: an instruction-following model that answers the questions which have no head.

`prompts.py` words a question, `tokens.py` turns that into the model's inputs, and `process.py` has
`worker.py` run the model. `reader.py` puts them together.
"""
