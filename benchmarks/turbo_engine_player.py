"""Holds vecenv's games in an interpreter whose `vizdoom` is env-vizdoom-turbo's engine.

It is spoken to as `turbo_player.py` is. Its first line is a checksum of some frames.
"""

import json
import os
import sys
from pathlib import Path


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.path.insert(0, str(Path(__file__).parent.parent))
    from benchmarks.sections.doom import frames_checksum, make_games
    from vecenv._bench.race import Stepper

    workload = json.loads(sys.argv[1])
    with make_games(**workload) as envs:
        print(frames_checksum(envs), file=answers)
        turn = Stepper.after_reset(envs).lock_step()
        for line in sys.stdin:
            print(*turn(float(line)), file=answers)


if __name__ == "__main__":
    main()
