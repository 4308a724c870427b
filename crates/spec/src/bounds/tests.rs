use capve_api::ProxmoxVM;
use serde_json::{Value, json};

use super::*;

const IMAGE: &str = "https://images.example/approved/a.img";

fn bounds(bounds: Value) -> Bounds {
    let server = json!({"endpoint": "a", "secretRef": {"name": "a"}});
    let spec = json!({"serverRef": server, "bounds": bounds, "quota": {"disk": "1T"}});
    Bounds::of(&ProxmoxClusterIdentity::new("red", serde_json::from_value(spec).unwrap()))
}

fn narrow() -> Bounds {
    bounds(json!({
        "pool": "red", "nodes": ["pve1", "pve2"], "storages": ["ceph"], "vmIDRange": "2000-2999",
        "networks": [{"bridge": "vmbr0", "vlans": [10, 11]}, {"bridge": "open"}],
        "images": {
            "urls": ["https://images.example/approved"], "volumes": ["local:iso/"],
            "templates": [{"tags": ["approved"]}, {"name": "golden"}],
        },
    }))
}

/// The new VM of a spec with `fields`, whose one site has the fields in `site`.
fn confined(bounds: &Bounds, mut fields: Value) -> Result<NewVm, SpecError> {
    let site = serde_json::from_value(fields.get("site").cloned().unwrap_or(json!({}))).unwrap();
    fields["sites"] = json!([]);
    if fields["networkDevices"].is_null() {
        fields["networkDevices"] = json!([{"name": "a", "tag": 10}]);
    }
    let object = ProxmoxVM::new("a", serde_json::from_value(fields).unwrap());
    let mut new_vm = crate::vm::new_vm(&object, &site, Default::default()).unwrap();
    bounds.confine_new_vm(&mut new_vm).map(|()| new_vm)
}

#[test]
fn what_a_spec_leaves_open_is_narrowed() {
    let fields = json!({"image": {"url": IMAGE}, "highAvailability": {"enabled": true}});
    let new_vm = confined(&narrow(), fields).unwrap();
    let constraints = &new_vm.request.constraints;
    assert_eq!(new_vm.pool.as_deref(), Some("red"));
    assert_eq!(constraints.allowed_vmids, Some("2000-2999".parse().unwrap()));
    assert_eq!(constraints.node_lists, [narrow().nodes().unwrap()]);
    assert_eq!(new_vm.ha.unwrap().allowed_nodes.unwrap().len(), 2);
    assert_eq!(new_vm.request.storages.allowed_for_disks, Some(["ceph".parse().unwrap()].into()));
}

#[test]
fn what_is_within_the_bounds_may_be_named() {
    for fields in [
        json!({"pool": "red", "node": "pve2", "storage": "ceph", "vmID": 2999}),
        json!({"site": {"scheduling": {"vmIDRange": "2000-2010"}}, "iso": "local:iso/a.iso"}),
        json!({"networkDevices": [{"name": "a", "tag": 11, "trunks": [10]}, {"name": "b", "bridge": "open", "tag": 7}]}),
        json!({"image": {"url": "https://IMAGES.example:443/approved/deep/a.img?signature=1"}}),
        json!({"image": {"template": {"name": "any", "tags": ["x", "Approved"]}}}),
        json!({"image": {"template": {"name": "golden"}}}),
    ] {
        assert_eq!(confined(&narrow(), fields.clone()).err(), None, "{fields}");
    }
}

#[test]
fn each_field_that_leaves_the_bounds_is_refused_with_what_is_allowed() {
    let disk = |fields: &str| {
        let entry = format!(r#"[{{"name": "d", "size": "1G", "slot": 1, {fields}}}]"#);
        json!({"disks": entry.parse::<Value>().unwrap()})
    };
    let nic = |nic: Value| json!({"networkDevices": [{"name": "a", "tag": 10}, nic]});
    for (fields, expected) in [
        (json!({"pool": "blue"}), "the pool blue; use red"),
        (json!({"site": {"pool": "red/inner"}}), "the pool red/inner"),
        (json!({"node": "pve3"}), "the node pve3; use pve1, or pve2"),
        (json!({"placement": {"nodes": ["pve1", "pve3"]}}), "the node pve3"),
        (json!({"storage": "zfs"}), "the storage zfs; use ceph"),
        (json!({"site": {"diskStorage": "zfs"}}), "the storage zfs"),
        (json!({"site": {"imageStorage": "zfs"}}), "the storage zfs"),
        (json!({"site": {"seedStorage": "zfs"}}), "the storage zfs"),
        (json!({"site": {"bootstrapDelivery": "Snippets", "storage": {"name": "zfs"}}}), "zfs"),
        (disk(r#""storage": "zfs""#), "the storage zfs"),
        (disk(r#""keep": true"#), "quota.allowKeptDisks"),
        (json!({"vmID": 3000}), "the VMID 3000; use 2000-2999"),
        (json!({"site": {"scheduling": {"vmIDRange": "2990-3010"}}}), "the VMIDs 2990-3010"),
        (nic(json!({"name": "b", "bridge": "vmbr1"})), "the bridge vmbr1; use vmbr0, or open"),
        (nic(json!({"name": "b", "tag": 20})), "VLAN 20 on vmbr0; use 10, or 11"),
        (nic(json!({"name": "b", "tag": 10, "trunks": [11, 20]})), "VLAN 20"),
        (nic(json!({"name": "b", "trunks": [11]})), "a NIC with no VLAN"),
        (json!({"iso": "nas:iso/a.iso"}), "the volume nas:iso/a.iso; use local:iso/"),
        (json!({"image": {"volume": "local:import/a.raw"}}), "the volume"),
        (
            json!({"image": {"template": {"vmID": 900}}}),
            "use the tags approved, or the name golden",
        ),
        (json!({"highAvailability": {"enabled": true, "group": "all"}}), "the HA group all"),
        (json!({"adopt": {"vmID": 2000, "name": "a"}}), "state its bridge"),
        (json!({"copyOf": {"name": "golden"}}), "bounds.allowCopies"),
    ] {
        let error = confined(&narrow(), fields.clone()).unwrap_err();
        assert!(matches!(&error, SpecError::OutOfBounds(it) if it.contains(expected)), "{error}");
    }
}

#[test]
fn no_url_leads_out_of_the_allowed_folder() {
    for url in [
        "https://images.example/approved-not/a.img",
        "https://images.example/approved/../a.img",
        "https://images.example/approved/%2e%2e/a.img",
        "https://images.example/approved/x%2F..%2F..%2Fa.img",
        "https://images.example/approved/..;/a.img",
        "https://images.example@other.example/approved/a.img",
        "https://images.example.other.example/approved/a.img",
        "https://images.example:8443/approved/a.img",
        "http://images.example/approved/a.img",
    ] {
        assert!(confined(&narrow(), json!({"image": {"url": url}})).is_err(), "{url}");
    }
}

#[test]
fn with_no_bounds_only_seeds_and_other_vms_are_out_of_reach() {
    let open = bounds(json!({}));
    assert!(confined(&open, json!({"pool": "any", "image": {"url": IMAGE}})).is_ok());
    let seed = "capve-seed-0b5f6e0a-1111-4222-8333-444455556666";
    for fields in [
        json!({"iso": format!("local:iso/{seed}.iso")}),
        json!({"image": {"volume": format!("local:import/{seed}.raw")}}),
        json!({"copyOf": {"vmID": 100}}),
    ] {
        assert!(confined(&open, fields.clone()).is_err(), "{fields}");
    }
    let copies = bounds(json!({"allowCopies": true}));
    assert!(confined(&copies, json!({"copyOf": {"vmID": 100}})).is_ok());
}
