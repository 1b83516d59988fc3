"""The parts that layers are made of. `part.py` says what each must know of itself.

A model can be sized up without torch, which is slow to import. So a part imports it only to make its operations.
"""
