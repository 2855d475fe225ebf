//! Every decision that Ebbtide makes, free of I/O and clocks.
