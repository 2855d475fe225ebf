#!/bin/bash
# Runs Ebbtide in one allocation. Options given to sbatch override these, and arguments after the
# script go to `ebbtide up`:  sbatch --nodes=8 ebbtide.sbatch --config site.toml
#
# What to hold. Add the --partition, --account and --mem that your site wants.
#SBATCH --job-name=ebbtide
#SBATCH --nodes=4
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=1-00:00:00
#
# Carry on with the other nodes when one fails.
#SBATCH --no-kill
# Checkpoint and stop five minutes before the time limit.
#SBATCH --signal=B:USR1@300
# Keep the log when the job is requeued.
#SBATCH --open-mode=append

# The state folder is $EBBTIDE_DIR, or ~/.ebbtide, and all nodes must share it.
# Without `exec`, Slurm's signal would stop at this shell.
exec ebbtide up "$@"
