//! All that Ebbtide knows about Slurm.
