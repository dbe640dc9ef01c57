"""The one compiled part. setup.cfg has all else."""

from setuptools import Extension, setup

kernel = Extension(
    "vecenv._core.frame_kernel",
    ["vecenv/_core/frame_kernel.c"],
    extra_compile_args=["-O3", "-ffp-contract=off"],
    py_limited_api=True,
    optional=True,  # Without a compiler, the same pixels come from OpenCV.
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
