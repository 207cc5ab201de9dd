"""One thin file for each command: flags in, a call, text out."""
