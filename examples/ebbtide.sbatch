#!/bin/bash
# Runs Ebbtide's manager in a small job. It leases GPU nodes from the [[pools]] of ebbtide.toml.
# `ebbtide init` writes both files for your site.
#
# Options given to sbatch override these, and arguments after the script go to `ebbtide up`.
# To hold nodes instead:  sbatch --nodes=4 --gpus-per-node=2 --cpus-per-task=8 ebbtide.sbatch
#
# Add the --partition, --account and --mem that your site wants.
#SBATCH --job-name=ebbtide
#SBATCH --nodes=1
#SBATCH --cpus-per-task=2
#SBATCH --time=1-00:00:00
#
# With several nodes, carry on with the others when one fails.
#SBATCH --no-kill
# Stop in order five minutes before the time limit.
#SBATCH --signal=B:USR1@300
# Keep the log when the job is requeued.
#SBATCH --open-mode=append

# The state folder is $EBBTIDE_DIR, or ~/.ebbtide, and all nodes must share it.
# Without `exec`, Slurm's signal would stop at this shell.
exec ebbtide up "$@"
