"""The HTML page: the report, the live view and the playground. web/contract.js has its data."""
