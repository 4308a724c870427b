//! `capve check` and `plan` on a manifest that names an identity.

use serde_json::json;

use super::Operator;
use crate::support::fixture::GROUP;

#[tokio::test]
async fn an_identity_in_the_file_gives_the_plan_its_bounds_and_otherwise_the_environment_does() {
    let mut operator = Operator::stock().await;
    operator.variables.insert("PROXMOX_IDENTITY", "team".into());
    let url = operator.server.url();
    let with_identity = |manifest: &str, bounds| {
        let server = json!({"endpoint": url, "secretRef": {"name": "team"}});
        let identity = json!({
            "apiVersion": format!("{GROUP}/v1beta1"), "kind": "ProxmoxClusterIdentity",
            "metadata": {"name": "team"}, "spec": {"serverRef": server, "bounds": bounds},
        });
        format!("{manifest}\n---\n{identity}\n")
    };
    for flavour in ["-identity", "-topology-identity"] {
        let manifest = operator.generate_from(flavour, 1).await.expect(0, &[]).out;
        operator.capve("plan -f -", &manifest).await.expect(0, &["pve1", "pve2", "pve3"]);

        let narrow = with_identity(&manifest, json!({"nodes": ["pve2"], "vmIDRange": "2000-2999"}));
        let plan = operator.capve("plan -f - -o json", &narrow).await.expect(0, &[]).json();
        assert!(
            plan["machines"].as_array().unwrap().iter().all(|it| it["node"] == "pve2"),
            "{plan}"
        );
        for (bounds, cause) in [
            (json!({"networks": [{"bridge": "vmbr9"}]}), "does not allow the bridge vmbr0"),
            (json!({"vmIDRange": "2999-2000"}), "must begin with the lower VMID"),
            (json!({"images": {"urls": ["https://images.example/*"]}}), "bounds.images.urls"),
        ] {
            operator
                .capve("check -f -", &with_identity(&manifest, bounds))
                .await
                .expect(2, &[cause]);
        }
        let neither =
            manifest.replace("identityRef", "nodeMetadata").replace("name: team", "zone: Host");
        operator
            .capve("check -f -", &neither)
            .await
            .expect(2, &["either serverRef or identityRef"]);
    }
}
