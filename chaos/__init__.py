"""Runs a cluster under load and faults, and checks what it promised; see docs/operations/chaos.md."""
