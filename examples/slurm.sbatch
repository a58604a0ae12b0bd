#!/bin/bash
# Trains across as many allocations as it takes. From the repository's root, with mpcore on the PATH:
#
#     sbatch --nodes=4 examples/slurm.sbatch runs/8b --config configs/gpt_8b_gqa.yaml data.train=data/web
#
#SBATCH --job-name=mpcore
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must come early enough for a step, a validation, the save in progress and one more save.
#SBATCH --signal=B:USR1@900

output_dir=${1:?usage: sbatch slurm.sbatch OUTPUT_DIR --config FILE [key=value ...]}
shift

# Each rank gets its share of the cores.
cpus=$((SLURM_CPUS_ON_NODE / SLURM_NTASKS_PER_NODE))
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cpus > 0 ? cpus : 1))}

saved() { ls "$output_dir"/checkpoints/step_*/manifest.json 2>/dev/null; }
saved_before=$(saved)

warned=
trap 'warned=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1  # to every rank, and not to this shell

# In the background, since the shell runs no trap while it waits for a command in the foreground.
# Once one rank has ended, the others get a minute to say why.
srun --kill-on-bad-exit=0 --wait=60 mpcore train "$@" "output_dir=$output_dir" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# A failure is tried again only if this attempt has saved something, so a mistake cannot loop for ever.
if [[ $warned || ($status != 0 && $(saved) != "$saved_before") ]]; then
    echo "Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
