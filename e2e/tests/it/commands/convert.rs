//! `capve convert` on the files of a cluster with a class.

use std::fs;

use capve_e2e::{documents, proxmox::TOKEN_ID};
use serde_json::{Value, json};

use super::Operator;
use crate::support::{assert_contains, capmox, labs, templates};

#[tokio::test]
async fn a_class_and_its_cluster_are_rewritten_together_or_not_at_all() {
    let operator = Operator::stock().await;
    let folder = labs::folder("convert");
    let secret =
        capmox::secret("own", &operator.server.url(), TOKEN_ID, &operator.proxmox.token_secret);
    let cluster = documents(&[capmox::cluster_of_class("192.0.2.10", 6443), secret]);
    let [class_file, cluster_file, ca_file] =
        ["class.yaml", "cluster.yaml", "ca.pem"].map(|it| folder.join(it).display().to_string());
    fs::write(&class_file, capmox::CLASS).unwrap();
    fs::write(&cluster_file, &cluster).unwrap();
    fs::write(&ca_file, operator.proxmox.simulator.ca_pem()).unwrap();
    let read = || [&class_file, &cluster_file].map(|path| fs::read_to_string(path).unwrap());

    let alone = format!("convert --write -f {class_file}");
    operator
        .capve(&alone, "")
        .await
        .expect(1, &["convert the class, its templates and its Clusters together"]);
    let both = format!("{alone} {cluster_file} --ca-file {ca_file}");
    operator.capve(&both, "").await.expect(1, &["pass --proxmox-cluster classy=<name>"]);
    assert_eq!(read(), [capmox::CLASS, &cluster]);
    let named = format!("{both} --proxmox-cluster classy=classy-x7k2p");
    operator
        .capve(&named, "")
        .await
        .expect(0, &["format: left out", "the variables endpoint, clone.machines"]);

    let [class, cluster] = read();
    assert_contains(&class, "# This comment stays");
    assert!(!class.contains("infrastructure.cluster.x-k8s.io/v1alpha2"), "{class}");
    let objects: Vec<Value> = serde_saphyr::from_multiple(&cluster).unwrap();
    let names = Vec::from_iter(objects.iter().map(|object| &object["metadata"]["name"]));
    assert_eq!(json!(names), json!(["classy", "classy-x7k2p-v4-icip", "own-capve"]));
    let topology = &objects[0]["spec"]["topology"];
    assert_eq!(topology["variables"][0], json!({"name": "clone", "value": {"greeting": "hello"}}));
    let selector = json!({"tags": ["k8s", "{version}"], "otherTags": "None"});
    assert_eq!(
        topology["variables"][3]["value"]["image"]["byVersion"],
        json!([{"template": selector}])
    );
    assert_eq!(
        topology["controlPlane"]["metadata"]["annotations"],
        json!({"vmid.qemu-scheduler/range": "500-599"})
    );

    operator.capve(&named, "").await.expect(0, &["nothing has changed"]);
    assert_eq!(read(), [&*class, &*cluster]);

    let size = json!({"cores": 3, "memory": 5000, "cpu": "x86-64-v2-AES"});
    templates::build(&operator.proxmox, "pve1", 900, "local-lvm", size).await;
    let stream = format!("{class}{cluster}");
    let plan = capve_e2e::eventually("the template's tags", 60, || async {
        let ran = operator.capve("plan -f -", &stream).await;
        anyhow::ensure!(ran.code == 0, "{ran:?}");
        Ok(ran.out)
    });
    assert_contains(plan.await.unwrap(), "5000 MiB");
}

#[tokio::test]
async fn what_cannot_be_converted_is_said() {
    let operator = Operator::stock().await;
    let cluster = capmox::cluster_of_class("192.0.2.10", 6443);
    let stream = format!("{}---\n{cluster}\n", capmox::CLASS);
    let line = "convert -f - --proxmox-cluster classy=a";
    operator.capve(line, &stream).await.expect(1, &["no Secret own", "--endpoint"]);
    let line = format!("{line} --endpoint https://pve.example:8006");
    operator.capve(&line, &stream).await.expect(0, &["name: own-capve", "did not verify"]);
    let piped =
        stream.replace("machineDeployment.version }}", "machineDeployment.version | lower }}");
    operator
        .capve(&line, &piped)
        .await
        .expect(1, &["patch \"workers\": only Cluster API can evaluate it"]);
    operator.capve(&line, "a: [").await.expect(2, &["not YAML"]);
    operator.capve(&line, "").await.expect(2, &["no Kubernetes object"]);
}

#[tokio::test]
async fn variables_keep_their_quotes_and_a_secret_its_annotations() {
    let manifest = r#"
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: ProxmoxCluster
metadata: {name: a, labels: {build: "${BUILD}"}}
spec:
  credentialsRef: {name: own}
  controlPlaneEndpoint:
    host: 192.0.2.10
    port: ${PORT}
---
apiVersion: v1
kind: Secret
metadata: {name: own, annotations: {prune: disabled}}
stringData: {url: "https://pve.example:8006", token: a@pve!b, secret: c}
---
keys: [${KEYS}]
"#;
    let ran = super::run("capve convert -f -", &Default::default(), manifest.as_bytes()).await;
    ran.expect(
        0,
        &[r#"build: "${BUILD}""#, "port: ${PORT}\n", "prune: disabled", "keys: [${KEYS}]"],
    );
}

#[tokio::test]
async fn a_topology_that_leaves_its_control_plane_out_gets_no_empty_one() {
    let mut cluster = capmox::cluster_of_class("192.0.2.10", 6443);
    json_patch::merge(&mut cluster, &json!({"spec": {"topology": {"controlPlane": null}}}));
    let class = capmox::CLASS.replace("vmIDRange: {start: 500, end: 599}", "");
    let line = "capve convert -f - --proxmox-cluster classy=a --endpoint https://pve.example:8006";
    let input = format!("{class}---\n{cluster}\n");
    let ran = super::run(line, &Default::default(), input.as_bytes()).await.expect(0, &[]);
    let objects: Vec<Value> = serde_saphyr::from_multiple(&ran.out).unwrap();
    let converted = objects.iter().find(|object| object["kind"] == "Cluster").unwrap();
    assert_eq!(converted["spec"]["topology"].get("controlPlane"), None);
}
