"""Many conversations under one set of settings. `runner.py` says how the parts fit."""
