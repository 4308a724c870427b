//! Adapts a generated cluster to a lab with few real container images, and to slow, emulated guests.

use anyhow::Result;
use serde_json::{Value, json};

use crate::shell::documents;

/// The one container image that every guest has.
pub const BUSYBOX: &str = "localhost/busybox:lab";
/// Where the mirror serves `cni_manifest`.
pub const CNI_PATH: &str = "/cni.yaml";

pub fn patch(manifest: &str) -> Result<String> {
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(manifest)?;
    for object in &mut objects {
        match object["kind"].as_str() {
            Some("KubeadmControlPlane") => {
                let config = &mut object["spec"]["kubeadmConfigSpec"];
                config["initConfiguration"]["skipPhases"] =
                    json!(["addon/coredns", "addon/kube-proxy"]);
                // Cluster API wants the same timeouts for both.
                for step in ["initConfiguration", "joinConfiguration"] {
                    config[step]["timeouts"] = patient_timeouts();
                }
                // Starved of CPU, these would lose their leases and restart.
                for component in ["controllerManager", "scheduler"] {
                    config["clusterConfiguration"][component]["extraArgs"] =
                        json!([{"name": "leader-elect", "value": "false"}]);
                }
                // In place of kube-vip, the one control plane machine has the address for good.
                config["bootCommands"] = json!([
                    "ip address add {{ ds.meta_data.control_plane_host }}/32 dev $(basename /sys/class/net/e*)"
                ]);
                push(
                    &mut config["preKubeadmCommands"],
                    json!("mv /etc/kubernetes/manifests/kube-vip.yaml /root/"),
                );
            }
            Some("KubeadmConfigTemplate") => {
                let config = &mut object["spec"]["template"]["spec"];
                config["joinConfiguration"]["timeouts"] = patient_timeouts();
            }
            // An emulated guest can take longer to reboot than the stock check allows.
            Some("MachineHealthCheck") => {
                let silent = json!({"type": "Ready", "status": "Unknown", "timeoutSeconds": 1800});
                object["spec"]["checks"]["unhealthyNodeConditions"] = json!([silent]);
            }
            _ => {}
        }
    }
    Ok(documents(&objects))
}

/// Longer kubeadm timeouts: an emulated API server takes more than the default minute to start.
fn patient_timeouts() -> Value {
    let steps = [
        "kubernetesAPICall",
        "controlPlaneComponentHealthCheck",
        "kubeletHealthCheck",
        "discovery",
        "tlsBootstrap",
    ];
    steps.into_iter().map(|step| (format!("{step}Seconds"), 600)).collect()
}

fn push(list: &mut Value, item: Value) {
    if let Some(list) = list.as_array_mut() {
        list.push(item);
    }
}

/// A network add-on in place of flannel. Pods get addresses, and reach only their own Node. Like
/// flannel's, the manifest names the default Pod network.
pub fn cni_manifest() -> String {
    let ipam = json!({"type": "host-local", "subnet": "10.244.0.0/16"});
    let network = json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "isGateway": true, "ipam": ipam}]});
    let script = format!("echo '{network}' >/cni/10-lab.conflist; exec busybox sleep inf");
    let pod = json!({
        "hostNetwork": true, "tolerations": [{"operator": "Exists"}],
        "containers": [{
            "name": "cni", "image": BUSYBOX, "command": ["busybox", "sh", "-c", script],
            "volumeMounts": [{"name": "cni", "mountPath": "/cni"}],
        }],
        "volumes": [{"name": "cni", "hostPath": {"path": "/etc/cni/net.d", "type": "DirectoryOrCreate"}}],
    });
    let labels = json!({"app": "cni"});
    let daemon_set = json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "cni", "namespace": "kube-system"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    });
    daemon_set.to_string()
}
