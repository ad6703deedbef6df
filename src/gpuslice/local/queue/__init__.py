"""Whose turn it is, and where each job goes.

Everyone works out the same plan from the state folder, and starts only their own jobs by it. So
no user's job waits on another user's process.
"""
