//! The size of a machine that takes it from its VM template.

use capve_api::{hardware::Hardware, machine::ProxmoxMachineSpec};
use capve_scheduler::{Request, Resources};

use crate::{SpecError, hardware};

/// The hardware of a machine with `sizeFromTemplate`, which lacks some of its size.
#[derive(Clone, Debug)]
pub struct OpenSize(Hardware);

impl OpenSize {
    /// The open size of `spec`, or `None` if that is known without Proxmox.
    pub fn of(spec: &ProxmoxMachineSpec) -> Option<Self> {
        let stated = spec.hardware.clone().unwrap_or_default();
        let is_open = stated.cpu.is_none() || stated.sockets.is_none() || stated.memory.is_none();
        (is_open && spec.size_from_template == Some(true)).then_some(Self(stated))
    }

    /// The whole hardware, for a `request` that lists the template's copies.
    pub fn hardware(&self, request: &Request) -> Result<Hardware, SpecError> {
        let mut sizes = Vec::new();
        for template in request.storages.copies.iter().flatten().filter_map(|copy| copy.hardware) {
            let mut whole = self.0.clone();
            whole.cpu.get_or_insert(template.cores);
            whole.sockets.get_or_insert(template.sockets);
            whole.memory.get_or_insert(template.memory_mib);
            sizes.push(whole);
        }
        sizes.dedup();
        let problem = match &sizes[..] {
            [only] => return Ok(only.clone()),
            [] => "the image is no template; state the size in hardware",
            _ => {
                "the copies of the template differ in size; make them alike, or state it in hardware"
            }
        };
        Err(SpecError::invalid("sizeFromTemplate", problem))
    }

    /// The CPUs and memory of that hardware.
    pub fn resources(&self, request: &Request) -> Result<Resources, SpecError> {
        Ok(hardware::size(&self.hardware(request)?))
    }
}
