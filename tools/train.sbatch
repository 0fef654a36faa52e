#!/usr/bin/env bash
# Train under SLURM, across time limits and pre-emption. Adjust the resources, or give them to sbatch:
#
#   source tools/env.sh
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 tools/train.sbatch egs/librispeech/train.py [FLAGS]
#
# Three minutes before the limit the ranks save and stop, and the job goes back into the queue. A job that
# is pre-empted gets SIGTERM, saves, and is requeued by SLURM itself. exp/ must be on a shared file system.
# A task is one rank on one GPU. Its CPUs run its loader workers; by default SLURM gives a task only one CPU.
# Prefer --gpus-per-node to --gpus-per-task, which hides the other GPUs from a task and can make NCCL fail.
#SBATCH --job-name asrkit
#SBATCH --cpus-per-task 8
#SBATCH --time 4:00:00
#SBATCH --requeue
#SBATCH --signal B:USR1@180
#SBATCH --open-mode append
set -uo pipefail

out_of_time=
trap 'out_of_time=yes; scancel --signal TERM "$SLURM_JOB_ID"' USR1  # reaches the steps, not this script
trap : TERM                                                       # the ranks get it too; wait for them

srun --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} python "$@" &
step=$!
while
  wait "$step"  # also returns after a trap
  status=$?
  kill -0 "$step" 2>/dev/null
do :; done

if [ -n "$out_of_time" ] && [ "$status" -ne 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
