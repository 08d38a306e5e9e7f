"""The rules that follow a training loop. Each module's `LoopRule` is found and run by the watcher.

A module named `a_b` is the rule `a-b`, and its docstring is the text of `phantomgrad explain`. One
whose name starts with an underscore observes on behalf of other rules.
"""
