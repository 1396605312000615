"""``tremula.compile`` for training frameworks. Import the module of the one that you use.

The forward and backward passes are compiled. The framework still accumulates, clips and steps.
"""
