//! Asking the cluster a question.

use ebbtide_scheduler::cluster::{Event, JobSpec, Submission};
use ebbtide_scheduler::energy::{Limit, Restriction};
use ebbtide_scheduler::{JobId, Resize, Span, Watts};

use crate::rig::{Rig, job};

/// All effects of a new power limit, which throttles a job, and of the time after it.
fn effects_of_a_limit(ask: impl Fn(&Rig, JobId)) -> Vec<String> {
    let mut rig = Rig::new(&[]);
    rig.add_node_with(2, |inventory| {
        inventory.devices.iter_mut().for_each(|it| it.min_power_limit = Some(Watts(100.0)));
    });
    let id = rig.submit(job("2", Resize::Never));
    let limit =
        Restriction { limit: Limit::Power(Watts(400.0)), from: None, until: None, every: None };
    let events = [Event::Restrictions(vec![limit]), Event::Signals(<_>::default()), Event::Tick];
    let outcomes = events.map(|event| {
        ask(&rig, id);
        let effects = rig.cluster.handle(rig.now, event);
        let caps: Vec<_> = rig.cluster.power_limits(&rig.cluster.nodes()[0]).collect();
        format!("{effects:?} {caps:?} {:?}", rig.cluster.wake_at())
    });
    outcomes.into()
}

#[test]
fn asking_changes_no_later_effect() {
    let ask = |Rig { cluster, now, .. }: &Rig, id| {
        let deadline = Some(*now + Span::from_hours(100 * 24));
        let spec = JobSpec { deadline, ..job("1", Resize::Restart) };
        assert!(cluster.quote(*now, Submission::new(JobId(2), spec)).is_ok());
        assert!(cluster.why(*now, id).is_some());
        cluster.budget(*now);
    };
    assert_eq!(effects_of_a_limit(ask), effects_of_a_limit(|_, _| {}));
}
