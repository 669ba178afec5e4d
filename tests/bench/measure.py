"""Timing on a noisy machine: runs take turns, and each figure is a median."""

import subprocess
import time
from statistics import median


def output_of(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def seconds_of(action, *args, **options):
    start = time.perf_counter()
    action(*args, **options)
    return time.perf_counter() - start


class Turns:
    """What each of some named actions returns, in each round."""

    def __init__(self, rounds, **actions):
        self.rounds = [{name: action() for name, action in actions.items()} for _ in range(rounds)]

    def median(self, figure):
        """`figure` is an action's name, or a function of one round."""
        return median(figure(one) if callable(figure) else one[figure] for one in self.rounds)

    def ratio(self, above, below):
        return self.median(lambda one: one[above] / one[below])
