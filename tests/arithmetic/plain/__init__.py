"""A slow, plain implementation of docs/arithmetic.md, to be read beside that page.

It shares no code with Tenure, and leaves no sum, no exponential and no logarithm to NumPy. It uses only operations that
IEEE 754 fixes, on whole arrays, and exact integers. A Python number takes the type of the array that it meets, just as
the page says of constants.
"""
