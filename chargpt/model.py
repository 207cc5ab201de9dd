from model import *  # noqa: F403  (the wheel holds the root file itself in this place)
