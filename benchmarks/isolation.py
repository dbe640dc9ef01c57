"""Each job gets a new process, so that none inherits another's imports, threads or crash."""

import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
from pathlib import Path

from benchmarks.section import Job, Options, Rows
from vecenv._core.system import kill_group


def run_isolated(job: Job, options: Options) -> Rows:
    # The rows come back in a file. A pipe would never close while a crashed job's forks hold it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        rows = Path(folder, "rows.pickle")
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_run, args=(job, options, rows))
        process.start()
        try:
            process.join()
        finally:
            kill_group(process.pid)
            process.kill()
            process.join()
        if not rows.exists():
            raise RuntimeError(f"{job} ended with exit code {process.exitcode}, and no result.")
        return pickle.loads(rows.read_bytes())


def _run(job: Job, options: Options, rows: Path) -> None:
    os.setpgid(0, 0)
    # Envs and peers print banners, and some leave files in the working folder.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    os.chdir(rows.parent)
    rows.write_bytes(pickle.dumps(job(options)))
    gc.collect()  # EnvPool ends its Doom games only now.
