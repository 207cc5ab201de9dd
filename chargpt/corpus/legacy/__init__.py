"""How the runs of checkpoint format 1 read their files. Frozen: mend nothing here.

Such a run must resume and score on the text and split that it began with, misread or not.
"""
