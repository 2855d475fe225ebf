//! A virtual clock around the scheduler, with baselines and reports.
