"""RISE: weighted SFT on the best of several attempts at each turn."""

from driftline.methods.awr import Awr


class Rise(Awr):
    branching = "best_of_n"
    credit = {"rule": "rise", "beta": 0.4}
