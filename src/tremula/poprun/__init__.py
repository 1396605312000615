"""The ``poprun`` command.

A supervisor (``supervisor``) starts one agent (``agent``) on each host, directly or through a
remote shell, and exchanges messages with it over its standard input and output. The agent runs
that host's instances on torchelastic. Only the agents import PyTorch.
"""
