"""Kill or save, then compare with a run that nothing has interrupted.

`make(**keywords)` builds a vector env of any kind. Each *stretch* is a function that plays the envs
for a while, in the same way every time, and returns what it has seen.
"""

import os
import signal

from tests.support import assert_same


def kill(envs, *workers):
    for worker in workers:
        os.kill(envs.worker_pids[worker], signal.SIGKILL)


def healed_and_unharmed(make, *stretches, workers=(0,), make_unharmed=None):
    """The results of two runs. In the first, `workers` are killed between the stretches."""
    with (make_unharmed or make)() as envs:
        expected = [stretch(envs) for stretch in stretches]
    kills = len(workers) * (len(stretches) - 1)
    with make(max_restarts=kills) as envs:
        results = [stretches[0](envs)]
        for stretch in stretches[1:]:
            kill(envs, *workers)
            results.append(stretch(envs))
        assert envs.restart_count == kills
    return results, expected


def assert_heals(make, *stretches, **options):
    assert_same(*healed_and_unharmed(make, *stretches, **options))


def resumed_and_unbroken(make, before, after, make_resumed=None, verify=False):
    """The results of `after` in new envs that load a checkpoint, and in those that saved it.

    The third result pairs what `load_state` has returned with what `before` has.
    """
    with make(journal=True) as envs:
        saved = before(envs)
        envs.save_state("state", verify=verify)
        expected = after(envs)
    with (make_resumed or make)(journal=True) as envs:
        loaded = envs.load_state("state")
        return after(envs), expected, (loaded, saved)


def assert_resumes(make, before, after, **options):
    """Return what `load_state` and `before` have returned."""
    results, expected, at_the_save = resumed_and_unbroken(make, before, after, **options)
    assert_same(results, expected)
    return at_the_save
