//! Nodes without NVML.

use ebbtide_agent::{DeviceSource, GrantedGpu, Hardware};
use ebbtide_proto::v1::{DeviceKind, Launch, NodeReport};

use crate::rig::Rig;

fn without_nvml(granted: Option<Vec<GrantedGpu>>) -> DeviceSource {
    let nvml_library = Some("/nowhere/libnvidia-ml.so.1".into());
    DeviceSource::Hardware(Hardware {
        granted,
        cpu_slots: Some(3),
        nvml_library,
        ..Hardware::default()
    })
}

#[tokio::test]
async fn a_node_without_gpus_offers_cpu_slots() {
    let rig = Rig::start(without_nvml(None)).await;
    let devices = rig.report_where(|_| true).await.devices;
    assert_eq!(devices.len(), 3);
    assert!(
        devices.iter().all(|slot| slot.kind() == DeviceKind::CpuSlot && slot.gpu_type == "cpu")
    );
}

#[tokio::test]
async fn granted_gpus_are_usable_without_nvml_and_their_readings_are_unknown() {
    let gpu = |name: &str| GrantedGpu { cuda_name: name.into(), gpu_type: Some("a100".into()) };
    let rig = Rig::start(without_nvml(Some(vec![gpu("2"), gpu("5")]))).await;
    let devices = rig.report_where(|_| true).await.devices;
    let readings = devices[0].readings.as_ref().unwrap();
    assert_eq!((devices[0].kind(), devices[0].gpu_type.as_str()), (DeviceKind::Gpu, "a100"));
    assert_eq!(
        (readings.watts, readings.absent["power"].as_str()),
        (None, "NVML is not installed")
    );

    let visible_devices = devices.iter().rev().map(|device| device.id.clone()).collect();
    rig.launch(1, Launch { visible_devices, ..rig.script("echo $CUDA_VISIBLE_DEVICES") });
    rig.exit_of(1).await;
    assert_eq!(rig.log(), "5,2\n");
}

#[tokio::test]
async fn simulated_gpus_are_labelled_and_their_power_follows_the_workers() {
    let rig = Rig::simulated().await;
    let watts = |report: &NodeReport| -> Vec<_> {
        report.devices.iter().filter_map(|device| device.readings.as_ref()?.watts).collect()
    };
    rig.launch(1, Launch { own_devices: vec!["sim1".into()], ..rig.script("sleep 600") });
    rig.report_where(|report| watts(report) == [40.0, 177.0]).await;
    rig.order(|orders| orders.workers[0].stop = true);
    let devices = rig.report_where(|report| watts(report) == [40.0, 40.0]).await.devices;
    let joules = |index: usize| devices[index].readings.as_ref().unwrap().energy_joules.unwrap();
    assert!(joules(1) > joules(0));
    assert!(devices.iter().all(|device| device.kind() == DeviceKind::Simulated));
}
