"""The graph that PopXL builds, and its way into the engine.

``ir`` has the SDK's private names for that graph, because popxl_addons edits it through them.
"""
