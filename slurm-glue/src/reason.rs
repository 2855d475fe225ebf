//! What the reason for which a job is pending means for it. The names are from `man squeue`.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// Priority, busy nodes or a dependency: it starts in its turn.
    Turn,
    /// A reservation or maintenance, before which a shorter job may fit.
    Reservation,
    /// A limit on what runs at once: it starts when another job has ended.
    Limit,
    /// It never starts, unless it asks for less.
    Size,
    /// It never starts, unless somebody does this.
    Fault(&'static str),
}

impl Obstacle {
    pub fn of(reason: &str) -> Self {
        let has = |parts: &[&str]| parts.iter().any(|part| reason.contains(part));
        if has(&["Held", "held", "JobHold"]) {
            Self::Fault("release it with `scontrol release`, or ask the site why it is held")
        } else if has(&["TimeLimit", "MaxWall", "MinutesPerJob"]) {
            Self::Fault("lower its time limit to what the site allows")
        } else if has(&["Invalid", "NotAllowed", "permitted", "AccountingPolicy"]) {
            Self::Fault("name an account, a QOS and a partition that you may use")
        } else if has(&["PartitionDown", "PartitionInactive"]) {
            Self::Fault("name a partition that is up")
        } else if has(&["NeverSatisfied", "ReservationDeleted", "QOSMin", "DeadLine"]) {
            Self::Fault("correct its options")
        } else if has(&["Grp"]) && has(&["Minutes", "Wall"]) && !has(&["RunMin"]) {
            Self::Fault("the account's time is used up; ask the site for more")
        } else if has(&["PerJob", "PerNode", "PartitionNodeLimit", "PartitionConfig"])
            || has(&["BadConstraints", "MaxMemPerLimit"])
        {
            Self::Size
        } else if has(&["Reserved for", "May be reserved", "Reservation"]) {
            Self::Reservation
        } else if has(&["Limit", "Max", "Grp"]) {
            Self::Limit
        } else {
            Self::Turn
        }
    }

    /// Whether it counts the user's own jobs alone.
    pub fn is_limit_on_the_user(reason: &str) -> bool {
        reason.contains("PerUser") || reason == "AssocMaxJobsLimit"
    }

    /// `None` if waiting is enough.
    pub fn remedy(self) -> Option<&'static str> {
        match self {
            Self::Size => Some("ask for no more GPUs, CPUs and memory than the site allows a job"),
            Self::Fault(remedy) => Some(remedy),
            Self::Turn | Self::Reservation | Self::Limit => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_waiting_cures_is_told_from_what_it_does_not() {
        let down = "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher \
                    priority partitions";
        for (reason, obstacle) in [
            ("Priority", Obstacle::Turn),
            (down, Obstacle::Turn),
            ("ReqNodeNotAvail, UnavailableNodes:n1", Obstacle::Turn),
            ("ReqNodeNotAvail, Reserved for maintenance", Obstacle::Reservation),
            ("QOSMaxJobsPerUserLimit", Obstacle::Limit),
            ("AssocGrpGRESRunMinutes", Obstacle::Limit),
            ("QOSMaxGRESPerJob", Obstacle::Size),
        ] {
            assert_eq!(Obstacle::of(reason), obstacle, "{reason}");
        }
        for reason in [
            "launch failed requeued held",
            "JobHeldAdmin",
            "PartitionTimeLimit",
            "QOSMaxWallDurationPerJobLimit",
            "AssocGrpBillingMinutes",
            "Job's account not permitted to use this partition (gpu allows a not b)",
        ] {
            assert!(matches!(Obstacle::of(reason), Obstacle::Fault(_)), "{reason}");
        }
    }
}
