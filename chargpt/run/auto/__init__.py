"""`--config auto`: settings from the text, the time budget and the speed of this machine."""
