"""A tour of gpuslice with real processes on simulated cards.

Of `views` it may import `overview`.
"""
