//! Fills the gaps in a machine's spec from its instance type.

use capve_api::{ProxmoxInstanceType, disk::ROOT, machine::ProxmoxMachineSpec};

use crate::{CommonSpec, SpecError, disks, fields::overlay};

impl CommonSpec {
    /// A machine's spec, with the instance type that it names. `found` is that, if it exists.
    pub(crate) fn of_sized_machine(
        spec: &ProxmoxMachineSpec,
        found: Option<&ProxmoxInstanceType>,
    ) -> Result<Self, SpecError> {
        let mut common = Self::of_machine(spec);
        let Some(name) = &spec.instance_type else { return Ok(common) };
        let Some(found) = found else { return Err(SpecError::InstanceTypeMissing(name.clone())) };
        let general = found.spec.clone();
        let hardware = &mut common.hardware;
        hardware.cpu = hardware.cpu.or(general.cpu);
        hardware.sockets = hardware.sockets.or(general.sockets);
        hardware.memory = hardware.memory.or(general.memory);
        hardware.cpu_type = hardware.cpu_type.take().or(general.cpu_type);

        let mut merged = general.disks.unwrap_or_default();
        if common.storage.is_some()
            && let Some(root) = merged.iter_mut().find(|disk| disk.name == ROOT)
        {
            root.storage = None;
        }
        for own in spec.disks.iter().flatten() {
            match merged.iter_mut().find(|disk| disk.name == own.name) {
                Some(disk) => *disk = overlay(disk.clone(), own),
                None => merged.push(own.clone()),
            }
        }
        common.disks = disks::in_order(&merged);
        Ok(common)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::common::tests::machine_spec;

    #[test]
    fn the_machine_wins_field_by_field() {
        let disks = json!([{"name": "root", "size": "9G", "storage": "a1"}, {"name": "data", "size": "1G", "ssd": false}]);
        let size =
            serde_json::from_value(json!({"cpu": 8, "memory": 8192, "disks": disks})).unwrap();
        let own = machine_spec(json!({
            "instanceType": "big", "storage": "b1", "hardware": {"cpu": 4},
            "disks": [{"name": "more", "size": "3G"}, {"name": "data", "size": "2G"}],
        }));
        let instance_type = ProxmoxInstanceType::new("big", size);
        let both = CommonSpec::of_sized_machine(&own, Some(&instance_type)).unwrap();
        assert_eq!(json!(both.hardware), json!({"cpu": 4, "memory": 8192}));
        assert_eq!(
            json!(both.disks),
            json!([
                {"name": "root", "size": "9G"}, {"name": "data", "size": "2G", "ssd": false, "slot": 1},
                {"name": "more", "size": "3G", "slot": 2},
            ])
        );
        let missing = CommonSpec::of_sized_machine(&own, None).unwrap_err();
        assert_eq!(missing, SpecError::InstanceTypeMissing("big".to_owned()));
    }
}
