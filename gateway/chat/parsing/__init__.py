"""Tells a model's thinking, its answer and its tool calls apart as the text arrives, in any chat format.

The readers are generators, which yield when they need more text. So each reads as if it had the whole output, and its
result does not depend on where the tokens divide.
"""
