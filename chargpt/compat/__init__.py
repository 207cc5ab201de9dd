"""All that exists only for earlier releases. Work on today's product need not open it."""
