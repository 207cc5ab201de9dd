"""The lab: a page that starts ordinary commands, and shows the run folders that they write."""
