"""The one way through for every request. `core.py` has its steps in order."""
