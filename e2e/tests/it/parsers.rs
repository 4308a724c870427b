//! Properties of every parser that we wrote, and of user text on its way into a VM.

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use capve_proxmox::{
    ByteSize, Checksum, Endpoint, Fingerprint, Mac, NodeName, PropertyString, StorageId, Upid,
    Version, VmConfig, VmId, VolumeId,
};
use capve_scheduler::{Config, Pattern, VmIdRange};
use capve_vm::{Claim, DiskSize, Image, Owner, OwnerLine};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use crate::support::{driver_harness::DriverHarness, proxmox, three_nodes};

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// `valid` as it is, or with one stretch replaced by anything.
fn near(valid: impl Into<String>) -> impl Strategy<Value = String> {
    let valid: Vec<_> = valid.into().chars().collect();
    (0..=valid.len(), 0..3usize, "(?s).{0,2}|[-:,=/.+ 0-9a-fG]{0,3}").prop_map(
        move |(at, cut, new)| {
            valid[..at]
                .iter()
                .copied()
                .chain(new.chars())
                .chain(valid.iter().copied().skip(at + cut))
                .collect()
        },
    )
}

/// Whatever is accepted prints as something that reads back the same.
fn reads_back<T: FromStr + Display + PartialEq + Debug>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse::<T>().ok(), Some(value), "{text:?}");
    }
}

fn claim() -> String {
    let (uuid, site) = ("0b5f6e0a-1111-4222-8333-444455556666", "01".repeat(32));
    json!({"version": 1, "owner": "K/n/m", "uuid": uuid, "site": site, "node": "a", "vmid": 120, "stage": "Born"}).to_string()
}

macro_rules! read_back {
    ($($name:ident: $type:ty = $valid:expr;)*) => {
        proptest! {
            #![proptest_config(config(256))]
            $(#[test]
            fn $name(text in near($valid)) {
                prop_assert!($valid.parse::<$type>().is_ok());
                reads_back::<$type>(&text);
            })*
        }
    };
}

read_back! {
    a_vmid_reads_back: VmId = "120";
    a_node_name_reads_back: NodeName = "pve-1";
    a_storage_id_reads_back: StorageId = "local_lvm.2";
    a_volume_id_reads_back: VolumeId = "local:100/vm-100-disk-0.raw";
    a_mac_reads_back: Mac = "BC:24:11:00:00:01";
    a_fingerprint_reads_back: Fingerprint = ["AB"; 32].join(":");
    a_size_reads_back: ByteSize = "1.5Gi";
    an_endpoint_reads_back: Endpoint = "https://a.example:8006/api2/json/";
    a_version_reads_back: Version = "9.2.11";
    a_task_id_reads_back: Upid = "UPID:pve2:0000A1B2:000000FF:00000010:qmstart:100:a@pve!t:";
    a_range_reads_back: VmIdRange = "100-150";
    a_regex_reads_back: Pattern = "^pve[0-9]+$";
    an_owner_reads_back: Owner = "ProxmoxMachine/ns/a";
    a_claim_reads_back: Claim = claim();
}

proptest! {
    #![proptest_config(config(256))]

    #[test]
    fn a_checksum_is_kept_but_for_its_case(text in near("aB".repeat(16))) {
        prop_assert!(text.parse::<Checksum>().ok().is_none_or(|checksum| checksum.hex == text.to_lowercase()));
    }

    #[test]
    fn only_a_plus_makes_a_size_relative(text in near("+10G")) {
        prop_assert!(text.parse::<DiskSize>().ok().is_none_or(|size| matches!(size, DiskSize::Extra(_)) == text.starts_with('+')));
    }

    #[test]
    fn a_provider_id_is_ours_only_under_its_scheme(text in near("proxmox://0b5f6e0a-1111-4222-8333-444455556666")) {
        prop_assert!(capve_vm::uuid_of_provider_id(&text).is_err() || text.starts_with("proxmox://"));
    }

    #[test]
    fn an_images_file_name_is_one_plain_word(url in near("https://a.example/b/c%2F.img?d=e")) {
        let file = Image::new(&url, None, None, 0).map(|image| image.file).unwrap_or_default();
        prop_assert!(file.len() < 128 && file.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)), "{file}");
    }

    #[test]
    fn a_vm_config_yields_only_what_it_holds(drive in near("s:vm-100-disk-0,size=8G"), nic in near("virtio=BC:24:11:00:00:01")) {
        let config = VmConfig::from_iter([("scsi0", drive.as_str()), ("net0", &nic), ("smbios1", &nic)]);
        let volume = config.drive("scsi0").unwrap().volume;
        prop_assert!(volume.as_ref().is_none_or(|volume| drive.contains(&volume.to_string())));
        prop_assert!(volume.and_then(|volume| volume.owner()).is_none_or(|owner| drive.contains(&owner.to_string())));
        prop_assert!(config.uuid().is_none() && config.mac(0).is_none_or(|_| nic.contains(':')));
    }

    #[test]
    fn a_guests_result_never_gets_its_own_words_into_a_condition(error in near("('scripts-user', Error('a: b'))")) {
        let modules = capve_cloudinit::failed_modules(&json!({"v1": {"errors": [error]}}).to_string()).unwrap();
        prop_assert!(modules[0].len() <= 40 && !modules[0].contains([':', '(', '\n']));
    }

    #[test]
    fn a_scheduler_config_is_read_or_refused_in_words(text in near("filters:\n  NodeName: {enable: false}\n")) {
        prop_assert!(text.parse::<Config>().err().is_none_or(|error| !error.to_string().is_empty()));
    }
}

/// The keys of a VM's config and of its property strings, or `None` if the spec is refused.
async fn keys_for(spec: serde_json::Value) -> Option<Vec<String>> {
    let mut machine = DriverHarness::new(proxmox(three_nodes())).machine("a", spec);
    capve_spec::machine::new_vm(&machine.object, &Default::default(), Default::default()).ok()?;
    machine
        .until(|report| !matches!(report.progress, capve_driver::Progress::Working(_)))
        .await
        .vm?;
    let config = machine.vm().config;
    let properties = ["net0", "cpu", "scsi0", "smbios1"]
        .map(|key| PropertyString::parse(&config[key], "default").to_string());
    let inner = properties
        .iter()
        .flat_map(|text| text.split(','))
        .filter_map(|pair| Some(pair.split_once('=')?.0));
    assert_eq!(
        OwnerLine::in_notes(&config.iter().collect()).map(|line| line.owner.to_string()).as_deref(),
        Some("ProxmoxMachine/ns/a")
    );
    // Tags come in a request of their own, which Proxmox may refuse.
    let keys = config.keys().map(String::as_str).filter(|key| *key != "tags");
    Some(keys.chain(inner).map(String::from).collect())
}

proptest! {
    #![proptest_config(config(96))]

    /// Without the CRD's patterns, which would refuse most of this first.
    #[test]
    fn user_text_adds_no_key_to_a_vm(field in 0..7usize, text in "(,tag=5|,hidden=1|&args=x|;kvm=0|\nkvm: 0|/../x|%2C| |a|1|\ncapve-owner: K/n/b){1,3}") {
        let spec = |text: &str| {
            let with = |index: usize, valid: &str| format!("{valid}{}", if index == field { text } else { "" });
            json!({
                "node": with(0, "pve1"), "storage": with(1, "local-lvm"),
                "hardware": {"cpuType": with(2, "host"), "networkDevice": {"bridge": with(3, "vmbr0"), "rate": with(4, "1")}},
                "options": {"description": with(5, "a"), "tags": [with(6, "a")]},
            })
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let (plain, hostile) = runtime.block_on(async { (keys_for(spec("")).await, keys_for(spec(&text)).await) });
        prop_assert!(plain.is_some() && (hostile.is_none() || hostile == plain));
    }
}
