"""Each job gets a new process, so that none inherits another's imports, threads or crash."""

import contextlib
import gc
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

from benchmarks.section import Job, Options, Rows


def run_isolated(job: Job, options: Options) -> Rows:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_run, job, options).result()


def _run(job: Job, options: Options) -> Rows:
    # Envs and peers print banners, and some leave files in the working folder.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        rows = job(options)
        gc.collect()  # EnvPool ends its Doom games only now, and they write as they go.
        return rows
