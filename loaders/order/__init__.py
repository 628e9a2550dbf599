"""Which examples each step has, and their random draws. It is all arithmetic: no I/O, and no torch.

An order has four stages. Sampling fills a line of places with examples. Arranging shuffles the places, grouping cuts
them into steps, and dealing shares each step out to the ranks.
"""
