"""`make test` has every Python outside the pods load this.

Most of those do little but import, and would spend a fifth of that time in search of garbage.
"""

import gc

gc.set_threshold(100_000)
