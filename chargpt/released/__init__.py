"""What keeps programs that were written against earlier releases working. Nothing here is new."""
