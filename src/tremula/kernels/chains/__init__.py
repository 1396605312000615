"""Chains of depthwise and 1x1 convolutions, normalisations, activations and pooling.

Such layers do little arithmetic for each number, so their speed is set by passes over memory. A
chain stores only what its convolutions make. Each sums the statistics of its result, and the next
layer normalises and activates as it reads. The backward pass does the same in reverse.
"""
