//! One node's devices and worker processes.
