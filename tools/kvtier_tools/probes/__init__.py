"""Measurements of this machine, for the doctor, the benchmarks and the GPU report: copies, the disk, model shapes."""
