"""Runs chains of element-wise operators, and the sums among them, as one pass over memory.

``steps`` describes each operator by a formula and by the memory that it touches, ``groups`` joins
the steps, ``assembly`` writes a group as a program, and ``passes`` has an interpreter run that.
"""
