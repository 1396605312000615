"""Turns a Program and a Plan into routines. ``driver`` shows the transforms in their order."""
