"""Fitting one pod onto one node, and the simple policies that choose among the fits.

It may import `ledger` and `model`.
"""
