//! What a worker is told of the network.

use crate::rig::Rig;

async fn interface_of_gloo(submitters: Option<&str>) -> String {
    let rig = Rig::simulated().await;
    let mut launch = rig.script("echo $GLOO_SOCKET_IFNAME");
    launch.variables.insert("EBBTIDE_HOST".into(), "127.0.0.1".into());
    let chosen = submitters.map(|name| ("GLOO_SOCKET_IFNAME".into(), name.into()));
    launch.command.as_mut().unwrap().environment.extend(chosen);
    rig.launch(1, launch);
    rig.exit_of(1).await;
    rig.log()
}

#[tokio::test]
async fn gloo_listens_at_the_nodes_address_unless_the_submitter_chose_an_interface() {
    assert_eq!(interface_of_gloo(None).await, "lo\n");
    assert_eq!(interface_of_gloo(Some("ib0")).await, "ib0\n");
}
