//! How fast a job runs and how much is left of it: declared, then learned.
