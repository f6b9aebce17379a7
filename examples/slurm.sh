#!/usr/bin/env bash
# PPO on an 8B model, sharded within each of two nodes of eight GPUs: sbatch examples/slurm.sh
#SBATCH --job-name=lit-rlhf
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
# All of a node's memory: RevertToBest keeps its snapshot there.
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Warn the ranks before the limit. Allow for one step and one save.
#SBATCH --signal=TERM@300

# A requeued job keeps its id, and so finds its folder, which every node must see.
# The first rank to exit leaves the others two minutes.
srun --kill-on-bad-exit=0 --wait=120 lit-rlhf fit --config gpu/8b_fsdp --trainer.strategy hsdp \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" \
    --run_dir "checkpoints/job_$SLURM_JOB_ID" --ckpt_path auto --save_minutes 20 "$@"
status=$?

# After SIGTERM (143) or SIGUSR1 (138), the run has saved and is not complete.
if [ "$status" -eq 143 ] || [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
