"""The Python side of the limiter: where the library is, and the files it reads."""
