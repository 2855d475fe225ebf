//! Which devices on which nodes.
