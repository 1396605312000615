"""The ``tremula`` command. Each sub-command is a module with a ``main(parser, words)``."""
