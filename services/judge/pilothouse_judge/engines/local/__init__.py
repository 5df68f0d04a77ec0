"""The engine that runs an ONNX sentence encoder in this process. It serves with NumPy alone.

A question that has a head is answered by `head.py`, and any other by the `reader`, `untaught.py` or
`nli.py`.
"""
