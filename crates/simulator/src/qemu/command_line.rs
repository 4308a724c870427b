//! QEMU's arguments for a VM config, as far as a guest can tell them from Proxmox's (`config_to_command`).

use super::socket::Names;
use crate::{
    Launch, Medium,
    model::{property, vm::family},
};

const X86_64_V2_AES: &str = "qemu64,+aes,+popcnt,+pni,+sse4.1,+sse4.2,+ssse3";

/// QEMU's arguments. `files` has the path of each drive's medium, in the order of the drives.
pub fn arguments(
    vm: &Launch,
    files: &[Option<String>],
    sockets: &Names,
    has_kvm: bool,
) -> Result<Vec<String>, String> {
    let get = |key: &str, default: &'static str| vm.config.get(key).map_or(default, String::as_str);
    if get("bios", "seabios") != "seabios" || get("arch", "x86_64") != "x86_64" {
        return Err("the simulator boots only x86-64 guests with SeaBIOS".into());
    }
    let uses_kvm = has_kvm && get("kvm", "1") == "1";
    let cpu = match property::read(get("cpu", "kvm64"), "cputype")
        .remove("cputype")
        .unwrap_or_default()
        .as_str()
    {
        "x86-64-v2-AES" if uses_kvm => X86_64_V2_AES.to_owned(),
        // Emulated AES crashes Linux's driver for it, and slows every Go map, which hashes with it.
        "x86-64-v2-AES" => "qemu64".to_owned(),
        "host" => "max".to_owned(),
        model => model.to_owned(),
    };
    let memory =
        property::read(get("memory", "512"), "current").remove("current").unwrap_or_default();
    let accelerator = if uses_kvm { "kvm" } else { "tcg" };
    let acpi = if get("acpi", "1") == "1" { "on" } else { "off" };

    let mut options = vec![
        ("machine", format!("{},acpi={acpi},accel={accelerator}", get("machine", "pc"))),
        ("cpu", cpu),
        ("smp", format!("sockets={},cores={}", get("sockets", "1"), get("cores", "1"))),
        ("m", memory),
        ("display", "none".to_owned()),
        (
            "action",
            format!("reboot={}", if get("reboot", "1") == "1" { "reset" } else { "shutdown" }),
        ),
        (
            "chardev",
            format!("socket,id=qmp,path={},abstract=on,server=on,wait=off", sockets.monitor),
        ),
        ("mon", "chardev=qmp,mode=control".to_owned()),
    ];
    options.extend(vm.uuid.as_ref().map(|uuid| ("smbios", format!("type=1,uuid={uuid}"))));
    options.extend(vm.config.get("serial0").map(|_| ("serial", "stdio".to_owned())));
    if property::read(get("agent", "0"), "enabled")
        .get("enabled")
        .is_some_and(|enabled| enabled == "1")
    {
        options.extend([
            (
                "chardev",
                format!("socket,id=qga,path={},abstract=on,server=on,wait=off", sockets.agent),
            ),
            ("device", "virtio-serial".to_owned()),
            ("device", "virtserialport,chardev=qga,name=org.qemu.guest_agent.0".to_owned()),
        ]);
    }
    options.extend(drives(vm, files)?);
    for (index, nic) in vm.nics.iter().enumerate() {
        let script = nic.bridge.as_ref().map_or("no".to_owned(), |bridge| format!("./up-{bridge}"));
        let device = if nic.model == "virtio" { "virtio-net-pci" } else { &nic.model };
        options.push(("netdev", format!("tap,id=net{index},script={script},downscript=no")));
        options.push(("device", format!("{device},netdev=net{index},mac={},romfile=", nic.mac)));
    }
    let options = options.into_iter().flat_map(|(name, value)| [format!("-{name}"), value]);
    Ok(["-nodefaults".to_owned()].into_iter().chain(options).collect())
}

fn drives(vm: &Launch, files: &[Option<String>]) -> Result<Vec<(&'static str, String)>, String> {
    let (scsihw, boot_order) =
        (vm.config.get("scsihw").map_or("lsi", String::as_str), vm.config.get("boot"));
    let is_q35 = vm.config.get("machine").is_some_and(|machine| machine.contains("q35"));
    let mut options = Vec::new();
    for (drive, file) in vm.drives.iter().zip(files) {
        let key = drive.key.as_str();
        let index: u32 = key[family(key).len()..].parse().unwrap_or_default();
        let (kind, medium) = match drive.medium {
            Medium::Disk(..) => ("hd", "format=qcow2,cache=unsafe"),
            Medium::Cdrom(Some(_)) => ("cd", "media=cdrom,format=raw"),
            Medium::Cdrom(None) => ("cd", "media=cdrom"),
        };
        let device = match family(key) {
            "scsi" => {
                let controller = if scsihw == "virtio-scsi-single" {
                    format!("virtioscsi{index}")
                } else {
                    "scsihw0".to_owned()
                };
                let model =
                    if scsihw.starts_with("virtio") { "virtio-scsi-pci" } else { "lsi53c895a" };
                let declaration = ("device", format!("{model},id={controller}"));
                if !options.contains(&declaration) {
                    options.push(declaration);
                }
                format!(
                    "scsi-{kind},bus={controller}.0,{}={index}",
                    if scsihw.starts_with("virtio") { "scsi-id=0,lun" } else { "scsi-id" }
                )
            }
            // On q35 these are SATA ports, each with room for one drive.
            "ide" if is_q35 => format!("ide-{kind},bus=ide.{index}"),
            "ide" => format!("ide-{kind},bus=ide.{},unit={}", index / 2, index % 2),
            "virtio" => "virtio-blk-pci".to_owned(),
            _ => return Err(format!("the simulator cannot attach {key}")),
        };
        let file = file
            .as_ref()
            .map(|path| format!(",file={}", path.replace(',', ",,")))
            .unwrap_or_default();
        let rank =
            boot_order.and_then(|order| order.split(['=', ';']).position(|entry| entry == key));
        let boot = rank.map(|rank| format!(",bootindex={rank}")).unwrap_or_default();
        options.push(("drive", format!("if=none,id=drive-{key},{medium}{file}")));
        let settings = property::read(vm.config.get(key).map_or("", String::as_str), "file");
        let names = ["serial", "wwn"]
            .map(|name| settings.get(name).map(|value| format!(",{name}={value}")));
        let names = String::from_iter(names.into_iter().flatten());
        options.push(("device", format!("{device},drive=drive-{key},id={key}{boot}{names}")));
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DiskId, LaunchDrive, LaunchNic};

    fn line(config: &[(&str, &str)], cdrom: &str, has_kvm: bool) -> String {
        let vm = Launch {
            config: config
                .iter()
                .map(|(key, value)| (key.to_string(), value.to_string()))
                .collect(),
            uuid: Some("u".into()),
            drives: [("scsi0", Medium::Disk(DiskId(1), None)), (cdrom, Medium::Cdrom(None))]
                .map(|(key, medium)| LaunchDrive { key: key.into(), medium })
                .into(),
            nics: vec![LaunchNic {
                model: "virtio".into(),
                mac: "m".into(),
                bridge: Some("vmbr0".into()),
            }],
        };
        let sockets = Names { monitor: "a".into(), agent: "b".into() };
        arguments(&vm, &[Some("d,1".into()), None], &sockets, has_kvm).unwrap().join(" ")
    }

    #[test]
    fn the_config_decides_what_the_guest_sees() {
        let single = line(
            &[("scsihw", "virtio-scsi-single"), ("boot", "order=scsi0"), ("agent", "1")],
            "scsi30",
            false,
        );
        for part in [
            "pc,acpi=on,accel=tcg",
            "type=1,uuid=u",
            "mac=m",
            "file=d,,1",
            "id=scsi0,bootindex=1",
            "bus=virtioscsi30.0,scsi-id=0,lun=30",
            "guest_agent",
        ] {
            assert!(single.contains(part), "{part} is not in {single}");
        }
        let q35 = line(&[("machine", "q35")], "ide2", true);
        for part in ["q35,acpi=on,accel=kvm ", "lsi53c895a", "ide-cd,bus=ide.2"] {
            assert!(q35.contains(part), "{part} is not in {q35}");
        }
        assert!(!q35.contains("guest_agent"));
    }
}
