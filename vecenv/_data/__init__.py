"""Trees, memory layout, infos, and the records that travel between parent and workers."""
