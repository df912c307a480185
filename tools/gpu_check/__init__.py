"""`make gpu-check`: all that a GPU can show of cudarpc, in ten minutes and one report."""
