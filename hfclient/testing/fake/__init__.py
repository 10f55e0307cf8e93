"""The fake endpoint: a script says what to answer, a fake server encodes it, a transport carries it."""
