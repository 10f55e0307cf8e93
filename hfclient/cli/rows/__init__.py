"""The input and output files of `hfclient batch`."""
