#!/bin/bash
# Compares a sweep on this job's nodes with an archive, which the first run records.
#
#   sbatch baseline.sbatch BASELINE TEXTFILE
#
# The job lands on any nodes, so keep TEXTFILE in a shared folder that one node_exporter reads.
# Weekly, with scrontab:
#
#   0 3 * * 0 sbatch /shared/baseline.sbatch /shared/baseline.json /shared/textfiles/baseline.prom
#
#SBATCH --job-name=fabricwatch-baseline
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=45
set -euo pipefail
umask 022

baseline=${1:?usage: sbatch baseline.sbatch BASELINE TEXTFILE}
textfile=${2:?usage: sbatch baseline.sbatch BASELINE TEXTFILE}
# The step ends before the job does, so that a hung sweep still leaves a result.
# Without MPI each task would be a sweep of its own. `srun --mpi=list` shows what this cluster has.
sweep=(srun --mpi=pmix --time=20 all_reduce_perf -b 8 -e 8G -f 2 -g 1)

if [[ ! -e $baseline ]]; then
    fabricwatch baseline record --output "$baseline" --launch -- "${sweep[@]}"
fi
exec fabricwatch baseline compare "$baseline" --textfile "$textfile" --launch -- "${sweep[@]}"
