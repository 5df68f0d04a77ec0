"""Ids that follow from others. Unlike minted ones, they need neither a clock nor chance."""

import hashlib


def direct_calls_id(tenant: str, user: str) -> str:
    """Stands for a session in what the judge keeps of a user's direct calls. It outlives their name."""
    return "usr_" + hashlib.sha256(f"{tenant}/{user}".encode()).hexdigest()


def decision_id(subject_id: str) -> str:
    """For a turn or a call that is judged once: judged again after a crash, it has the same id."""
    return "dec_" + subject_id.partition("_")[2]
