//! A job has at most one MIG slice of each GPU.

use ebbtide_scheduler::cluster::Device;
use ebbtide_scheduler::{JobId, Resize, Span};

use crate::rig::{Rig, job};

/// One node with two GPUs, a and b, each cut into two small slices and a large one.
fn sliced() -> Rig {
    let mut rig = Rig::new(&[0]);
    let slice = |id: &str| {
        let gpu_type = if id.ends_with('2') { "3g.20gb" } else { "1g.5gb" };
        Device { parent: Some(id[..1].into()), ..Device::new(id.into(), gpu_type.into()) }
    };
    for agent in rig.agents.values_mut() {
        agent.inventory.devices = ["a0", "a1", "a2", "b0", "b1", "b2"].map(slice).into();
    }
    rig.wait(Span::from_secs(1));
    rig
}

/// The GPUs that the job's slices are cut from.
fn gpus(rig: &Rig, id: JobId) -> String {
    let devices = rig.serials(id).into_iter().flat_map(|serial| rig.worker(id, serial).devices());
    devices.map(|device| &device.as_str()[..1]).collect()
}

#[test]
fn each_job_gets_one_slice_of_each_gpu() {
    let mut rig = sliced();
    for _ in 0..3 {
        let id = rig.submit(job("2", Resize::Never));
        assert_eq!(gpus(&rig, id), "ab");
    }
}

#[test]
fn a_job_grows_onto_another_gpu_and_no_further() {
    let mut rig = sliced();
    let id = rig.train("1..4");
    assert_eq!(gpus(&rig, id), "ab");
    rig.resize(id, "1");
    rig.exit(id, 2, ebbtide_scheduler::cluster::Exit::Success);
    assert_eq!(gpus(&rig, id), "a");
    rig.resize(id, "2");
    assert_eq!(gpus(&rig, id), "ab");
}

#[test]
fn a_job_of_more_ranks_than_there_are_gpus_is_refused_with_the_reason() {
    let refusal = sliced().try_submit(job("3", Resize::Never)).unwrap_err().to_string();
    assert!(refusal.contains("2 of its 3 ranks; a job can have only one MIG slice"), "{refusal}");
}
