"""Checkpoints: the states that a thread has been in, and the writes that led from one to the next.

A checkpoint names its values, which are made of `pieces`. A piece is stored once for each thread,
however many checkpoints and writes hold it.
"""
