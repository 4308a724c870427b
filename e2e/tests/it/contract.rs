//! The optional parts of Cluster API's contract.

use capve_api::keys;
use serde_json::{Value, json};

use crate::support::{
    assert_contains,
    fixture::{Fixture, GROUP},
    machine_spec,
};

#[tokio::test]
async fn a_template_tells_the_autoscaler_its_size_once_its_instance_type_exists() {
    let fixture = Fixture::new("capacity").await;
    let ours = |kind, spec| {
        fixture.object(&format!("{GROUP}/v1beta1"), kind, "big", json!({"spec": spec}))
    };
    let gpu = json!({"mapping": "gpu", "resourceName": "nvidia.com/gpu"});
    let fields = json!({"instanceType": "big", "hardware": {"sockets": 2, "pciDevices": [gpu, gpu, {"mapping": "nic"}]}});
    let template = json!({"template": {"spec": machine_spec(&fixture.proxmox, fields)}});
    fixture.shell.apply(&[ours("ProxmoxMachineTemplate", template)]).await.unwrap();
    fixture.until_event("InstanceTypeMissing").await;

    let size = json!({"cpu": 8, "memory": 32768, "disks": [{"name": "root", "size": "100G"}]});
    fixture.shell.apply(&[ours("ProxmoxInstanceType", size)]).await.unwrap();
    assert_eq!(
        fixture.until("pxmt/big", |it| it["status"]["capacity"].is_object()).await["status"],
        json!({
            "capacity": {"cpu": "16", "memory": "32768Mi", "ephemeral-storage": "102400Mi", "nvidia.com/gpu": "2"},
            "nodeInfo": {"architecture": "amd64", "operatingSystem": "linux"},
        })
    );
}

#[tokio::test]
async fn an_endpoint_that_a_hosted_control_plane_sets_later_reaches_the_machines() {
    let fixture = Fixture::new("hosted").await;
    fixture.create_cluster().await;
    fixture
        .until("cluster/c", |it| {
            it["status"]["initialization"]["infrastructureProvisioned"] == true
        })
        .await;
    // Nothing dials it: the cluster has no kubeconfig.
    let endpoint = json!({"host": "api.hosted.invalid", "port": 443});
    fixture.patch("pxc/c", json!({"spec": {"controlPlaneEndpoint": endpoint}})).await;
    fixture.until("cluster/c", |it| it["spec"]["controlPlaneEndpoint"] == endpoint).await;
    fixture.create_machine("a", json!({})).await;
    fixture.until_running("a").await;
    assert_contains(String::from_utf8_lossy(&fixture.seed_of("a")), "api.hosted.invalid");
}

#[tokio::test]
async fn an_externally_managed_cluster_is_not_written_to_and_its_machines_come_and_go() {
    let fixture = Fixture::new("managed-elsewhere").await;
    let server = json!({"endpoint": fixture.server.url(), "secretRef": {"name": "credentials"}});
    let fields = json!({"metadata": {"annotations": {keys::capi::MANAGED_BY: "terraform"}}, "spec": {"serverRef": server}});
    let cluster = fixture.object(&format!("{GROUP}/v1beta1"), "ProxmoxCluster", "c", fields);
    fixture.shell.pipe("kubectl create -f -", &cluster.to_string()).await.unwrap();
    fixture.create_cluster().await;
    fixture.create_machine("a", json!({})).await;
    fixture.until_reason("pxm/a", "Ready", "WaitingForClusterInfrastructure").await;

    let status = json!({"initialization": {"provisioned": true}});
    fixture.patch("pxc/c --subresource status", json!({"status": status})).await;
    fixture.until_running("a").await;
    fixture.delete("machine/a").await;
    fixture.until_gone("pxm/a").await;
    let cluster = fixture.get("pxc/c").await;
    assert_eq!((&cluster["status"], &cluster["metadata"]["finalizers"]), (&status, &Value::Null));
}
