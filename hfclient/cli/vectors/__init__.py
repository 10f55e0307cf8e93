"""The parts of `hfclient embed`."""
