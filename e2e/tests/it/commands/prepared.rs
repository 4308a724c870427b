//! `capve plan` and `capve vms` show prepared images.

use serde_json::{Value, json};
use tokio::time;

use super::Operator;
use crate::{
    prepared::{VERSION, add, harness, until_no_builder, until_ready},
    support::{templates::until_sampled, three_nodes},
};

#[tokio::test]
async fn an_image_is_planned_to_be_built_once_and_is_listed_once_it_has_been() {
    let (mut harness, _) = harness(three_nodes());
    let operator = Operator::of(harness.proxmox.clone()).await;
    let manifest = operator.generate(2).await;
    operator.capve("plan -f -", &manifest).await.expect(0, &["PREPARED IMAGE", "build once"]);
    let plan = async || operator.capve("plan -f - -o json", &manifest).await.json();
    let before = plan().await;
    assert_eq!(["images", "preparations"].map(|it| before[it].as_array().unwrap().len()), [1, 1]);

    let objects: Vec<Value> = serde_saphyr::from_multiple(&manifest).unwrap();
    let template = objects.iter().find(|it| it["kind"] == "ProxmoxMachineTemplate").unwrap();
    harness.machine_spec["image"] = template["spec"]["template"]["spec"]["image"].clone();
    time::pause();
    harness.add_cluster().await;
    add(&harness, "a", VERSION, json!({"node": "pve2"}));
    until_ready(&harness, "a").await;
    until_no_builder(&harness).await;
    until_sampled().await;
    time::resume();

    let after = plan().await;
    let preparation = &after["preparations"][0];
    assert_eq!(json!([after["images"], preparation["nodes"]]), json!([[], ["pve2"]]));
    let base = format!("-{} ({VERSION})", preparation["id"].as_str().unwrap());
    operator.capve("vms", "").await.expect(0, &["prepared", &base]);
}
