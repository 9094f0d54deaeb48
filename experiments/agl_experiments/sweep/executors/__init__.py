"""Local, Ray and Slurm executors."""
