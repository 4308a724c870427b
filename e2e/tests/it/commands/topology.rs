//! `capve check` and `plan` on a Cluster with a topology.

use serde_json::json;

use super::Operator;
use crate::support::manual::production_example;

#[tokio::test]
async fn a_topology_gets_the_plan_of_the_plain_cluster_with_the_same_variables() {
    let mut operator = Operator::stock().await;
    operator.variables.insert("WORKER_MEMORY", "16Gi".into());
    let mut plans = Vec::new();
    for flavour in ["-dhcp", "-topology"] {
        let manifest = operator.generate_from(flavour, 2).await.expect(0, &[]).out;
        plans.push(operator.capve("plan -f -", &manifest).await.expect(0, &["16384 MiB"]).out);
    }
    assert_eq!(plans[0], plans[1]);
}

#[tokio::test]
async fn the_example_is_planned_and_each_mistake_in_it_is_named() {
    let operator = Operator::stock().await;
    let example = production_example(&operator.server.url(), &operator.proxmox);
    let plan = operator.capve("plan -f - -o json", &example).await.expect(0, &[]).json();
    let nodes = Vec::from_iter(plan["machines"].as_array().unwrap().iter().map(|it| &it["node"]));
    assert_eq!(nodes.len(), 8);
    assert_eq!(json!(nodes[5..]), json!(["pve1", "pve2", "pve3"]), "{plan}");

    for (from, to, cause) in [
        ("cpu: 8", "cores: 8", "hardware.cores"),
        ("memory: 32Gi", "memory: 32", "hardware.memory"),
        ("size: 200G", "size: '200'", "with a unit"),
        ("/var/lib/longhorn", "/var", "mountPoint"),
        ("name: options", "name: tags", "no variable tags"),
        ("name: image", "name: cloudInit", "image"),
        (
            "          fromPool: {apiGroup: ipam.cluster.x-k8s.io, kind: InClusterIPPool, name: vlan-20}\n      -",
            "          port: 443\n      -",
            "either host or fromPool",
        ),
        ("class: worker", "class: gpu", "no worker class"),
        ("{name: capve}", "{name: mine}", "lacks its ClusterClass mine"),
    ] {
        operator.capve("check -f -", &example.replacen(from, to, 1)).await.expect(2, &[cause]);
    }
    let too_large = example.replace("memory: 32Gi", "memory: 1Ti");
    operator.capve("check -f -", &too_large).await.expect(1, &["production-storage"]);
}
