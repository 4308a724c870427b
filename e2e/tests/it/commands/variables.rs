//! A property of the template's variables: whatever is typed, a manifest that passes `capve check`
//! asks for what was meant.

use capve_api::{ProxmoxMachine, ProxmoxMachineTemplate};
use capve_spec::machine::new_vm;
use capve_vm::NewVm;
use fastrand::Rng;
use serde_json::Value;

use super::Operator;

const CASES: u64 = 80;

/// A value that someone has in mind, and the ways in which they may type it.
struct Intent {
    variable: &'static str,
    /// The form of the manual. Any other must give the same cluster as this, or be refused.
    clean: String,
    others: Vec<String>,
}

fn intent(rng: &mut Rng) -> Intent {
    let number = |variable, n: u32| {
        let others = ["0{}", "00{}", "+{}", "{}.0", "0x{}", "{}e0", "{},", "{} # note"];
        Intent { variable, clean: n.to_string(), others: fill(&others, &n.to_string()) }
    };
    let text = |variable, clean: String, others: &[&str]| Intent {
        variable,
        others: fill(others, &clean),
        clean,
    };
    let (gib, host) = (rng.u32(2..64), rng.u8(2..20));
    let amounts = ["{}", "{}G", "{}g", "{} GB", "{}GiB", "0{}Gi", "{}.0G", "{}gigs", "{},0G"];
    let amount = |variable| Intent {
        variable,
        clean: format!("{gib}Gi"),
        others: [
            fill(&amounts, &gib.to_string()),
            fill(&["{}M", "{}Mi", "0{}", "+0{}", " 00{}"], &(gib * 1024).to_string()),
        ]
        .concat(),
    };
    match rng.u8(0..16) {
        0 => number("WORKER_CPU", rng.u32(1..32)),
        1 => number("CONTROL_PLANE_CPU", rng.u32(2..32)),
        2 => number("PROXMOX_VLAN", rng.u32(1..400)),
        3 => number("CONTROLPLANE_PORT", rng.u32(1024..7777)),
        4 => number("IP_PREFIX", rng.u32(16..25)),
        5 => amount("WORKER_MEMORY"),
        6 => amount("CONTROL_PLANE_MEMORY"),
        7 => amount("WORKER_DISK"),
        8 => amount("CONTROL_PLANE_DISK"),
        9 => text(
            "IP_GATEWAY",
            format!("192.0.2.{host}"),
            &["{}/24", "{}.", "0{}", "https://{}", ""],
        ),
        10 => Intent {
            variable: "IP_RANGE",
            clean: format!("192.0.2.{host}-192.0.2.99"),
            others: fill(
                &[
                    "192.0.2.{} - 192.0.2.99",
                    "192.0.2.{}-99",
                    "192.0.2.{},192.0.2.99",
                    "192.0.2.99-192.0.2.{}",
                ],
                &host.to_string(),
            ),
        },
        11 => Intent {
            variable: "NAME_SERVERS",
            clean: format!("192.0.2.{host},2001:db8::53"),
            others: fill(
                &[
                    "192.0.2.{}, 2001:db8::53,",
                    "192.0.2.{} 2001:db8::53",
                    "192.0.2.{};2001:db8::53",
                ],
                &host.to_string(),
            ),
        },
        12 => text("POD_CIDR", format!("10.{host}.0.0/16"), &["{}/16", "[{}]"]),
        13 => text("PROXMOX_BRIDGE", "vmbr0".to_owned(), &["{}.20", "VMBR0", "{},vmbr1"]),
        14 => text(
            "IMAGE_CHECKSUM",
            format!("{:064x}", rng.u128(..)),
            &["sha256:{}", "SHA256:{}", "{}  cloud.img", "sha512:{}", ""],
        ),
        _ => text("IMAGE_URL", format!("https://images.example/{host}.img"), &["<{}>", "{}.xz"]),
    }
}

fn fill(forms: &[&str], value: &str) -> Vec<String> {
    forms.iter().map(|form| form.replace("{}", value)).collect()
}

/// What a manifest asks for: the VM of each machine template, and every other object as it is.
#[derive(Debug, PartialEq)]
struct Meaning(Vec<NewVm>, Vec<Value>);

fn meaning(manifest: &str) -> Option<Meaning> {
    let mut meaning = Meaning(Vec::new(), Vec::new());
    for mut object in serde_saphyr::from_multiple::<Value>(manifest).ok()? {
        if object["kind"] == "ProxmoxMachineTemplate" {
            let template: ProxmoxMachineTemplate = serde_json::from_value(object.clone()).ok()?;
            let machine = ProxmoxMachine::new("a", template.spec.template.spec);
            meaning.0.push(new_vm(&machine, &Default::default(), Default::default()).ok()?);
            object = object["spec"]["template"]["spec"]["networkDevices"].take();
        }
        meaning.1.push(object);
    }
    Some(meaning)
}

#[tokio::test]
async fn no_value_passes_the_check_and_means_something_else() {
    let mut operator = Operator::stock().await;
    operator.capve("check -f -", &operator.generate(1).await).await.expect(0, &[]);
    let stock = operator.variables.clone();
    let (mut understood, mut refused, mut wrong) = (0, 0, Vec::new());
    for seed in 0..CASES {
        let mut rng = Rng::with_seed(seed);
        let Intent { variable, clean, mut others } = intent(&mut rng);
        others.extend(fill(&[" {}", "{} ", "{}\r", "{}\n", "'{}'", "\"{}\"", "{}\u{a0}"], &clean));
        let typed = rng.choice(others).unwrap();

        operator.variables = stock.clone();
        operator.variables.insert(variable, clean);
        let meant = meaning(&operator.generate(1).await).unwrap();
        operator.variables.insert(variable, typed.clone());
        let generated = operator.generate_from("", 1).await;
        if generated.code == 0 && meaning(&generated.out).as_ref() == Some(&meant) {
            understood += 1;
        } else if generated.code == 0 {
            let checked = operator.capve("check -f -", &generated.out).await;
            if !matches!(checked.code, 1 | 2) {
                wrong.push(format!("seed {seed}: {variable}={typed:?}"));
            }
            refused += 1;
        }
    }
    assert_eq!(wrong, [""; 0]);
    assert!(understood > CASES / 5 && refused > CASES / 5, "{understood} and {refused}");
}
