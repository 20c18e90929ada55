"""The loop on a CPU, with one member on each core."""
