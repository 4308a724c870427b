//! Every request that the client can send, against the schema of Proxmox's API viewer.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use capve_driver::{AddressLookup, Progress};
use capve_e2e::proxmox::{Proxmox, TOKEN_ID, lab_setup};
use capve_preflight::role::{Setup, SnippetStorages};
use capve_proxmox::{HaChange, HaTable, Route, TaskFilter};
use capve_simulator::{LoggedRequest, Profile, Release, SilentGuests, VmSummary};
use capve_site::Operation;
use regex::Regex;
use serde_json::{Value, json};
use strum::VariantArray;

use crate::{
    site::{every_disk, every_option, ha::joined, map_gpus, root_options},
    support::{
        driver_harness::{self, DriverHarness},
        linked, merge, templates,
    },
};

type Fields = BTreeMap<String, String>;

/// Takes machines down every path, with every option. Returns what CAPVE sent, without the administrator's calls.
async fn exercise(profile: Profile) -> Vec<LoggedRequest> {
    let setup = Setup {
        snippet_storages: SnippetStorages::Any,
        high_availability: true,
        pci_mappings: vec!["gpu".parse().unwrap()],
        ..lab_setup(&profile).unwrap()
    };
    let proxmox = &Proxmox::set_up(profile, Arc::new(SilentGuests), &setup.to_string()).unwrap();
    let harness = DriverHarness::new(proxmox.clone());
    harness.site().reader.version().await.unwrap();
    assert!(!harness.site().client.has_pool("k8s").await.unwrap());
    let mut machine = harness.machine("a", every_option(true));
    machine.object.spec.vm_id = Some(120);
    machine.until(|report| report.progress == Progress::Working(Some(Operation::Create))).await;
    machine.restart_in(&harness);
    let vm = machine.settle().await.vm.unwrap();
    let mut lookup = AddressLookup::new(Vec::new(), Arc::new(|| ()));
    tokio::time::sleep(Duration::from_secs(100)).await;
    lookup.refresh(&harness.site(), &vm, false, &driver_harness::first_nic()).await;
    let client = driver_harness::client(proxmox, driver_harness::token(proxmox));
    client.guest_file(&vm.node, vm.vmid, "/a b").await.unwrap_err();
    client.guest_host_name(&vm.node, vm.vmid).await.unwrap_err();
    harness
        .admin(&format!("PUT {}/config", machine.path()), json!({"delete": "description"}))
        .await;
    machine.joined = true;
    machine.settle().await;
    machine.delete().await;
    let other = harness.running("b", every_option(false)).await.vm();
    exercise_migration(&harness, &other).await;
    exercise_snippets(&harness).await;
    exercise_clones(&harness).await;
    exercise_ha(&harness).await;
    // Only a task that has dropped out of its node's list is asked about by name.
    let task = &client.recent_tasks().await.unwrap()[0].upid;
    client.task_outcome(task).await.unwrap();
    client.task_progress(task, 0).await.unwrap();
    // Only ZFS, or a storage that is missing, makes the site ask for these.
    client.storage_configs().await.unwrap();
    client.pending_keys(&"pve1".parse().unwrap(), 120.try_into().unwrap()).await.unwrap_err();

    let mut sent = proxmox.simulator.requests();
    let before_root = sent.len();
    sent.retain(|request| request.user == TOKEN_ID);
    DriverHarness::with_credentials(driver_harness::root(proxmox), proxmox.clone())
        .running("c", root_options())
        .await;
    [sent, proxmox.simulator.requests().split_off(before_root)].concat()
}

async fn exercise_migration(harness: &DriverHarness, vm: &VmSummary) {
    let client = &harness.site().client;
    let (node, vmid) = (vm.node.parse().unwrap(), vm.vmid.try_into().unwrap());
    client.host_cpu(&node).await.unwrap();
    assert!(client.running_guests(&node).await.unwrap().contains(&vmid));
    client.migration_check(&node, vmid).await.unwrap();
    client.migrate_vm(&node, vmid, &node, true).await.unwrap_err();
    client.tasks(&node, TaskFilter::On(vmid)).await.unwrap();
}

async fn exercise_snippets(harness: &DriverHarness) {
    let storage = "snips".parse().unwrap();
    capve_site::storages::make_snippet_storage(&harness.site().reader, &storage, "/snips")
        .await
        .unwrap();
    let mut machine =
        harness.machine("s", json!({"networkDevices": [{"name": "a"}, {"name": "b"}]}));
    machine.use_snippets("snips");
    machine.settle().await;
    machine.joined = true;
    machine.until(|report| report.claim.as_ref().is_some_and(|claim| claim.seed.is_none())).await;
    let removal =
        capve_site::storages::remove_empty_storage(&harness.site().reader, &storage).await.unwrap();
    assert_eq!(removal, capve_site::storages::Removal::Done);
}

async fn exercise_clones(harness: &DriverHarness) {
    harness.running("linked", linked()).await;
    templates::build(&harness.proxmox, "pve1", 900, "ceph", json!({})).await;
    map_gpus(harness, &["pve2"]).await;
    templates::until_sampled().await;
    let mut spec = every_disk();
    merge(&mut spec, templates::by_name("Auto"));
    spec["hardware"]["pciDevices"] = json!([{"mapping": "gpu", "mdev": "nvidia-63"}]);
    harness.running("moved", spec).await;
}

async fn exercise_ha(harness: &DriverHarness) {
    let placement = json!({"nodes": ["pve1", "pve2", "pve3"], "antiAffinity": [{"group": "db", "required": true}]});
    let mut machines = Vec::new();
    for name in ["h1", "h2", "h3"] {
        machines.push(joined(harness, name, json!({"placement": placement})).await);
    }
    // Its own group or rule is changed, and then has to go.
    for nodes in [Some(vec!["pve1".into(), "pve2".into()]), None] {
        machines[0].object.spec.placement.as_mut().unwrap().nodes = nodes;
        machines[0].settle().await;
    }
    machines[0].delete().await;
    // Only early releases of 9 leave a resource's rule behind.
    let removal = HaChange::Remove(HaTable::Rules, "capve-gone".into());
    let client = driver_harness::client(&harness.proxmox, driver_harness::token(&harness.proxmox));
    if client.ha_config().await.unwrap().has_rules {
        client.change_ha(&removal).await.unwrap();
    }
}

/// The parameters in `path`, if it is of `template`. A volume's name may hold slashes.
fn match_path(template: &str, path: &str) -> Option<Fields> {
    // Compiling a pattern is slow, and this rules out nearly all.
    if template.split('/').any(|part| !part.starts_with('{') && !path.contains(part)) {
        return None;
    }
    let pattern =
        template.replace("{volume}", "(?<volume>.+)").replace('{', "(?<").replace('}', ">[^/]+)");
    let regex = Regex::new(&format!("^{pattern}$")).unwrap();
    let captures = regex.captures(path)?;
    Some(
        regex
            .capture_names()
            .flatten()
            .map(|name| (name.to_owned(), captures[name].to_owned()))
            .collect(),
    )
}

fn check_fields(declared: &Value, given: &Fields) -> Result<(), String> {
    for (name, schema) in declared.as_object().into_iter().flatten() {
        if schema["optional"].is_null() && schema["alias"].is_null() && !given.contains_key(name) {
            return Err(format!("{name} is missing"));
        }
    }
    given.iter().try_for_each(|(name, value)| {
        let indexed = format!("{}[n]", name.trim_end_matches(|c: char| c.is_ascii_digit()));
        let schema =
            declared.get(name).or(declared.get(indexed)).ok_or(format!("{name} is unknown"))?;
        check_value(schema, value).map_err(|problem| format!("{name}={value}: {problem}"))
    })
}

fn check_value(schema: &Value, value: &str) -> Result<(), String> {
    let require = |holds: bool, rule: &str| {
        holds.then_some(()).ok_or(format!("breaks {rule} {}", schema[rule]))
    };
    let limit = |rule: &str| schema[rule].as_f64().or_else(|| schema[rule].as_str()?.parse().ok());
    let number = value.parse::<f64>().ok();
    let is_of_type = match schema["type"].as_str() {
        Some("boolean") => ["0", "1"].contains(&value),
        Some("integer") => value.parse::<i64>().is_ok(),
        Some("number") => number.is_some(),
        _ => true,
    };
    require(is_of_type, "type")?;
    require(limit("minimum").is_none_or(|minimum| number >= Some(minimum)), "minimum")?;
    require(limit("maximum").is_none_or(|maximum| number <= Some(maximum)), "maximum")?;
    require(limit("maxLength").is_none_or(|length| value.len() as f64 <= length), "maxLength")?;
    require(schema["enum"].as_array().is_none_or(|values| values.contains(&json!(value))), "enum")?;
    if let Some(pattern) = schema["pattern"].as_str() {
        require(
            Regex::new(&format!("^(?:{})$", pattern.replace("(?^:", "(?:")))
                .unwrap()
                .is_match(value),
            "pattern",
        )?;
    }
    let Some(keys) = schema["format"].as_object() else { return Ok(()) };
    let default_key =
        keys.iter().find(|(_, key)| !key["default_key"].is_null()).map_or("", |(name, _)| name);
    let pairs = value.split(',').map(|pair| pair.split_once('=').unwrap_or((default_key, pair)));
    check_fields(
        &schema["format"],
        &pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
    )
}

fn check(schema: &Value, request: &LoggedRequest) -> Result<Route, String> {
    let mut routes = Route::VARIANTS.iter().filter(|route| route.method() == *request.method);
    let (route, mut given) = routes
        .find_map(|route| Some((*route, match_path(route.template(), &request.path)?)))
        .ok_or("no such route")?;
    let endpoint =
        schema["paths"][route.template()].get(&request.method).ok_or("not in the schema")?;
    if request.user == TOKEN_ID
        && (endpoint["allowtoken"] != 1 || endpoint["permissions"].is_null())
    {
        return Err("not open to tokens".into());
    }
    given.extend(request.parameters.clone());
    // It is newer than this schema. The client asks again without it where it is refused.
    if route == Route::AddHaResource {
        given.remove("auto-rebalance");
    }
    check_fields(&endpoint["parameters"]["properties"], &given).map(|()| route)
}

#[tokio::test(start_paused = true)]
#[ignore = "needs CAPVE_TEST_DATA"]
async fn every_request_fits_the_schemas_of_8_and_9() {
    for (release, file) in [(Release::V8, "pve-schema-8.json"), (Release::V9, "pve-schema-9.json")]
    {
        let schema: Value = serde_json::from_str(&super::read(file)).unwrap();
        let sent = exercise(Profile { release, ..Profile::shared_storage() }).await;
        let used: Vec<_> = sent
            .iter()
            .map(|request| {
                check(&schema, request).unwrap_or_else(|problem| panic!("{request:?}: {problem}"))
            })
            .collect();
        // 8.4 has no rules, and 9 takes no change to a group.
        let applies = |route: &Route| match release {
            Release::V8 => !route.template().contains("/ha/rules"),
            Release::V9 => !route.template().contains("/ha/groups"),
        };
        let unchecked: Vec<_> = Route::VARIANTS
            .iter()
            .filter(|route| !used.contains(route) && applies(route))
            .collect();
        assert!(unchecked.is_empty(), "never sent, so never checked: {unchecked:?}");

        let create = &sent[used.iter().position(|route| *route == Route::CreateVm).unwrap()];
        for (key, wrong) in
            [("colour", "1"), ("acpi", "true"), ("vcpus", "0"), ("net0", "model=virtio,vlan=1")]
        {
            let mut broken = create.clone();
            broken.parameters.insert(key.into(), wrong.into());
            assert!(check(&schema, &broken).is_err(), "the check passes {key}={wrong}");
        }
    }
}
