//! The real manager and API server, with no Cluster API, and the examples of `docs/vms.md`.

use std::{fs, sync::Arc, time::Duration};

use capve_e2e::{Guests, Installed, Management, proxmox::Proxmox};
use capve_simulator::{IdleGuests, Profile, Release};
use serde_json::{Value, json};

use crate::support::{
    assert_config, assert_contains, bases_and_vms,
    fixture::{Fixture, GROUP, condition},
    labs, manual,
};

fn proxmox(name: &str, release: Release) -> Proxmox {
    let profile = Profile { name: name.into(), ..Profile::cluster(release, 2) };
    Proxmox::new(profile, Arc::new(IdleGuests(Duration::ZERO))).unwrap()
}

/// Those of the page, for these two sites and the lab's image.
fn examples(west: &Fixture, east: &Fixture) -> String {
    let mut text =
        manual::yaml_blocks(&fs::read_to_string(labs::checkout().join("docs/vms.md")).unwrap())
            .join("---\n");
    for (name, site) in [("west", west), ("east", east)] {
        text = text.replace(&format!("https://pve1.{name}.example:8006"), &site.server.url());
    }
    assert!(!text.contains(":8006"), "an example would be dialled");
    text
}

#[tokio::test(flavor = "multi_thread")]
async fn kubectl_alone_creates_edits_adopts_and_deletes_vms_on_two_sites() {
    let settings = labs::settings("vms", Guests::Modelled);
    let management = Management::start_with(&settings, Installed::Capve).await.unwrap();
    let _manager = management.start_manager("capve", &["--leader-elect=false"]).await.unwrap();
    let west = Fixture::on(&management.shell, "vms", proxmox("west", Release::V9)).await;
    let east = Fixture::on(&management.shell, "unused", proxmox("east", Release::V8)).await;
    let secrets = [("west", &west), ("east", &east)].map(|(name, site)| {
        west.object("v1", "Secret", name, json!({"stringData": site.credentials()}))
    });
    west.shell.apply(&secrets).await.unwrap();

    let admin = async |call: &str, parameters| west.proxmox.admin(call, parameters).await.unwrap();
    let nas = json!({"vmid": 120, "name": "nas", "scsi0": "local-lvm:8", "memory": 2048, "smbios1": "uuid=99999999-1111-4222-8333-444455556666"});
    admin("POST /nodes/pve1/qemu", nas).await;
    let iso = "https://images.example/debian.iso";
    west.proxmox.simulator.publish(iso, "an installer".into());
    admin(
        "POST /nodes/pve2/storage/local/download-url",
        json!({"content": "iso", "filename": "debian.iso", "url": iso}),
    )
    .await;
    west.shell.pipe("kubectl -n vms apply -f -", &examples(&west, &east)).await.unwrap();
    let is_done =
        |vm: &Value| vm["status"]["sync"] == "InSync" && condition(vm, "Ready")["status"] == "True";
    let all =
        west.until("pxvm", |list| list["items"].as_array().unwrap().iter().all(is_done)).await;
    assert_eq!(all["items"].as_array().unwrap().len(), 5);

    let site_of =
        async |name: &str| west.get(&format!("pxvm/{name}")).await["status"]["site"].take();
    assert_ne!(site_of("lb-1").await, site_of("lb-2").await);
    let bastion =
        west.until("pxvm/bastion", |vm| vm["status"]["addresses"][0].is_string()).await["status"]
            .take();
    let row = west.kubectl("get pxvm/bastion --no-headers").await;
    for cell in
        [&bastion["node"], &bastion["vmID"], &bastion["addresses"][0], &bastion["macAddresses"][0]]
    {
        assert_contains(&row, cell.to_string().trim_matches('"'));
    }
    assert!(["west", "running", "InSync"].iter().all(|cell| row.contains(cell)), "{row}");

    let vm =
        || west.proxmox.simulator.vms().into_iter().find(|vm| bastion["vmID"] == vm.vmid).unwrap();
    west.patch(
        "pxvm/bastion",
        json!({"spec": {"hardware": {"cpu": 3}, "drift": {"interval": "10s", "policy": "Report"}}}),
    )
    .await;
    admin(&format!("PUT /nodes/{}/qemu/{}/config", vm().node, vm().vmid), json!({"onboot": 0}))
        .await;
    west.until("pxvm/bastion", |vm| vm["status"]["outOfSync"] == json!(["cores", "onboot"])).await;
    west.patch("pxvm/bastion", json!({"spec": {"drift": {"policy": "Correct"}}})).await;
    west.until_reason("pxvm/bastion", "InSync", "PendingRestart").await;
    assert_config(&vm(), "cores=3 onboot=1");
    west.until_event("Corrected").await;

    for (object, spec, why) in [
        ("bastion", json!({"image": {"url": "https://images.example/b.img"}}), "cannot change"),
        ("nas", json!({"adopt": {"vmID": 121}}), "cannot change"),
        ("installer", json!({"sshAuthorizedKeys": ["a"]}), "cloud-init"),
        ("bastion", json!({"drift": {"interval": "1s"}}), "from 10s"),
        ("bastion", json!({"disks": [{"name": "logs", "size": "1G"}]}), "slot"),
        (
            "bastion",
            json!({"disks": [{"name": "logs", "size": "1G", "slot": 9}]}),
            "keeps its bus and slot",
        ),
    ] {
        let patch =
            format!("kubectl -n vms patch pxvm/{object} --type merge --patch-file /dev/stdin");
        assert_contains(
            west.shell.pipe(&patch, &json!({"spec": spec}).to_string()).await.unwrap_err(),
            why,
        );
    }
    let commands = west.shell.clone().with(west.proxmox.variables(&west.server.url()));
    assert_contains(commands.run("capve vms").await.unwrap(), "ProxmoxVM/vms/bastion");
    assert_contains(commands.run("capve vms --orphans").await.unwrap(), "No orphans");

    west.kubectl("delete secrets,pxvm --all --timeout 10m").await;
    let [left] = &bases_and_vms(&west.proxmox).1[..] else {
        panic!("only the adopted VM is to stay")
    };
    assert_eq!(left.vmid, 120);
    assert!(left.config["description"].starts_with("capve-released: ProxmoxVM/vms/nas "));
    assert_eq!(bases_and_vms(&east.proxmox).1, []);

    // The same manager takes up Cluster API's kinds when they come.
    let spec = json!({"serverRef": {"endpoint": west.server.url(), "secretRef": {"name": "west"}}});
    west.shell
        .apply(&[west.object(
            &format!("{GROUP}/v1beta1"),
            "ProxmoxCluster",
            "c",
            json!({"spec": spec}),
        )])
        .await
        .unwrap();
    management.add_cluster_api_kinds().await.unwrap();
    west.until_reason("pxc/c", "Ready", "WaitingForOwner").await;
}
