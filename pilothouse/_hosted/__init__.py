"""Agents that were written for another framework. Each has a folder here, and an entry in config/_hosted.py.

The runner steps such an agent, and the tools service runs its tools, both through `base.HostedAgent`.
"""
