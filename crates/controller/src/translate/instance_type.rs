//! Fills the gaps in a machine's spec from its instance type.

use capve_api::{
    ProxmoxInstanceType,
    conditions::Reason,
    disk::{Disk, ROOT},
    machine::ProxmoxMachineSpec,
};

use crate::ConditionDetail;

/// `found` is the instance type that `spec` names, if that exists.
pub fn sized(
    spec: &ProxmoxMachineSpec,
    found: Option<&ProxmoxInstanceType>,
) -> Result<ProxmoxMachineSpec, ConditionDetail> {
    let mut spec = spec.clone();
    let Some(name) = &spec.instance_type else { return Ok(spec) };
    let missing = || {
        let message =
            format!("there is no ProxmoxInstanceType {name} in the machine's namespace; create it");
        ConditionDetail::new(Reason::InstanceTypeMissing, message)
    };
    let size = found.ok_or_else(missing)?.spec.clone();
    let hardware = spec.hardware.get_or_insert_default();
    hardware.cpu = hardware.cpu.or(size.cpu);
    hardware.sockets = hardware.sockets.or(size.sockets);
    hardware.memory = hardware.memory.or(size.memory);
    hardware.cpu_type = hardware.cpu_type.take().or(size.cpu_type);

    let mut disks = size.disks.unwrap_or_default();
    let has_own_storage = spec.storage.as_ref().is_some_and(|name| !name.is_empty());
    for root in disks.iter_mut().filter(|disk| disk.name == ROOT && has_own_storage) {
        root.storage = None;
    }
    for own in spec.disks.take().into_iter().flatten() {
        match disks.iter_mut().find(|disk| disk.name == own.name) {
            Some(disk) => *disk = overridden(own, disk.clone()),
            None => disks.push(own),
        }
    }
    spec.disks = Some(disks);
    Ok(spec)
}

fn overridden(mut own: Disk, general: Disk) -> Disk {
    own.size = own.size.or(general.size);
    own.storage = own.storage.or(general.storage);
    own.format = own.format.or(general.format);
    own.keep = own.keep.or(general.keep);
    own.ssd = own.ssd.or(general.ssd);
    own.discard = own.discard.or(general.discard);
    own.iothread = own.iothread.or(general.iothread);
    own.cache = own.cache.or(general.cache);
    own.backup = own.backup.or(general.backup);
    own
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::translate::tests::spec;

    #[test]
    fn the_machine_wins_field_by_field() {
        let disks = json!([{"name": "root", "size": "9G", "storage": "a1"}, {"name": "data", "size": "1G", "ssd": false}]);
        let size =
            serde_json::from_value(json!({"cpu": 8, "memory": 8192, "disks": disks})).unwrap();
        let own = spec(json!({
            "instanceType": "big", "storage": "b1", "hardware": {"cpu": 4},
            "disks": [{"name": "more", "size": "3G"}, {"name": "data", "size": "2G"}],
        }));
        let both = json!(sized(&own, Some(&ProxmoxInstanceType::new("big", size))).unwrap());
        assert_eq!(both["hardware"], json!({"cpu": 4, "memory": 8192}));
        assert_eq!(
            both["disks"],
            json!([{"name": "root", "size": "9G"}, {"name": "data", "size": "2G", "ssd": false}, {"name": "more", "size": "3G"}])
        );
        assert_eq!(sized(&own, None).unwrap_err().reason, Reason::InstanceTypeMissing);
    }
}
