"""Wire protocols: encoding requests, decoding replies and errors, and repair. No I/O."""
