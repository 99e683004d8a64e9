"""System services: devices, threads, memory, processes, progress and atomic file output."""
