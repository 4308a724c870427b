//! Real guests under QEMU: cloud-init, kubeadm and the kubelet judge what CAPVE makes.
//! `make test-guests` runs these, one at a time, in a network namespace.

use anyhow::{Context, Result, ensure};
use capve_e2e::{
    eventually,
    proxmox::Proxmox,
    real::{GATEWAY, offline::BUSYBOX},
};
use serde_json::{Value, json};

use crate::support::{
    assert_contains, assert_nothing_left, count_writes, disks_and_seeds,
    fixture::{Fixture, GROUP, condition},
    labs, merge,
    snippets::SnippetHost,
};

/// Emulation is slow, and slower on a busy machine.
const WAIT_TIMEOUT: u64 = 1500;
const SUCCEED: &str =
    "mkdir -p /run/cluster-api && echo success > /run/cluster-api/bootstrap-success.complete";

/// Runs the installer as for Kubernetes 1.38. With no internet, `curl` serves a stand-in for containerd 2,
/// which notes its start and becomes the packaged one.
const INSTALL_FOR_1_38: &str = r#"
mkdir -p /stub/bin && cd /stub
printf '#!/bin/sh\n[ "$1" != --version ] || exec echo containerd v2.2.1\necho started >/stub/log\nexec /usr/bin/containerd "$@"\n' >bin/containerd
printf '#!/bin/sh\ncase "$4" in *.sha256sum) sha256sum /stub/release.tgz ;; -o) cp /stub/release.tgz "$5" ;; esac\n' >curl
printf '#!/bin/sh\necho v1.38.0\n' >kubeadm
chmod +x bin/containerd curl kubeadm && tar -czf release.tgz bin
PATH=/stub:/usr/local/bin:$PATH sh /var/lib/capve/install-kubernetes.sh v1.38.0 unused >&2
/usr/local/bin/containerd --version; cat log"#;

/// A shell in a guest, by way of the administrator and the guest agent.
struct Console<'a> {
    proxmox: &'a Proxmox,
    vm: String,
}

impl<'a> Console<'a> {
    fn of(proxmox: &'a Proxmox, machine: &Value) -> Self {
        let status = &machine["status"];
        Self {
            proxmox,
            vm: format!("/nodes/{}/qemu/{}", status["node"].as_str().unwrap(), status["vmID"]),
        }
    }

    /// Runs `script` until it succeeds, and returns what it printed.
    async fn run(&self, script: &str) -> String {
        let attempt = || async {
            let started = self
                .proxmox
                .admin(
                    &format!("POST {}/agent/exec", self.vm),
                    json!({"command": ["/bin/sh", "-ec", script]}),
                )
                .await?;
            let status = format!("GET {}/agent/exec-status?pid={}", self.vm, started["pid"]);
            let ended = || async {
                Some(self.proxmox.admin(&status, Value::Null).await?)
                    .filter(|status| status["exited"] == 1)
                    .context("it runs")
            };
            let status = eventually("the command", 60, ended).await?;
            ensure!(status["exitcode"] == 0, "{status}");
            Ok(status["out-data"].as_str().unwrap_or_default().trim().to_owned())
        };
        eventually(script, 600, attempt).await.unwrap()
    }

    /// The instance ID, the host keys and the NICs' addresses, once cloud-init has finished. A Node's
    /// pod bridge is left out, as it is not there until a Pod starts.
    async fn identity(&self) -> String {
        self.run(
            "test -f /run/cloud-init/result.json; cat /var/lib/cloud/data/instance-id /etc/ssh/ssh_host_*.pub
             ip -brief -4 address show scope global | grep '^e'; ip route show default",
        )
        .await
    }

    /// Checks that the seed has gone, and that a boot without it changes nothing.
    async fn assert_survives_a_boot_without_the_seed(&self) {
        let no_seed = || async {
            disks_and_seeds(self.proxmox)
                .iter()
                .all(|volume| !volume.contains("seed"))
                .then_some(())
                .context("one is left")
        };
        eventually("the seeds to go", 60, no_seed).await.unwrap();
        let (before, boot) = (
            self.identity().await,
            self.run("! blkid -c /dev/null -t LABEL=cidata && cat /proc/sys/kernel/random/boot_id")
                .await,
        );
        // Without `forceStop`, this fails unless the guest shuts itself down.
        self.proxmox
            .admin(&format!("POST {}/status/shutdown", self.vm), json!({"timeout": 300}))
            .await
            .unwrap();
        self.proxmox.admin(&format!("POST {}/status/start", self.vm), json!({})).await.unwrap();
        assert_eq!(self.identity().await, before);
        assert_ne!(self.run("cat /proc/sys/kernel/random/boot_id").await, boot);
    }
}

/// A Cluster with no control plane, and the spec of a small machine with the stock image and `fields`.
async fn fixture(namespace: &'static str) -> (Fixture, impl Fn(Value) -> Value) {
    let lab = labs::real().await;
    let fixture = Fixture::on(&lab.shell, namespace, lab.proxmox.clone()).await;
    fixture.create_cluster().await;
    let spec = |fields| {
        let image = json!({"url": lab.shell.variables["IMAGE_URL"], "checksum": lab.shell.variables["IMAGE_CHECKSUM"]});
        let mut spec =
            json!({"image": image, "hardware": {"cpu": 1, "memory": 1024, "disk": "8G"}});
        merge(&mut spec, fields);
        spec
    };
    (fixture, spec)
}

/// Whether cloud-init's result has been read.
fn is_judged(machine: &Value) -> bool {
    condition(machine, "Bootstrapped")["message"].to_string().contains("cloud-init ")
}

async fn clean_up(fixture: &Fixture) {
    fixture.delete("cluster/c").await;
    fixture.until_gone("cluster/c").await;
    assert_nothing_left(&fixture.proxmox);
}

#[tokio::test]
#[ignore = "boots real guests"]
async fn one_boot_applies_the_whole_seed_in_order_and_the_next_needs_none() {
    let (fixture, spec) = fixture("one-boot").await;
    let clones = count_writes(&fixture.proxmox, "/clone");
    let note = |text: &str| format!("echo {text} >> /order");
    let user = json!({
        "bootcmd": [note("user-boot")],
        "writeFiles": [{"path": "/both", "content": "user"}, {"path": "/mine", "content": "{{ not a template }} é\u{1f600}"}],
        "runCmd": [note("user-run-$(cat /both)")],
    });
    let bootstrap = json!({
        "bootcmd": [note("bootstrap-boot")],
        // cloud-init warns of the unknown key, and goes on: a recoverable error.
        "write_files": [{"path": "/both", "content": "bootstrap", "no_such_key": true}],
        "runcmd": [note("{{ ds.meta_data.provider_id }}"), SUCCEED],
    });
    let devices = json!([
        {"name": "eth0", "mtu": 1400, "ipv4": {"address": "198.18.0.50/24", "gateway": GATEWAY}},
        {
            "name": "second", "rename": true, "mtu": 1300, "ipv6": {"address": "2001:db8::5/64", "gateway": "2001:db8::1"},
            "routes": [{"to": "2001:db8:7::/48", "via": "2001:db8::2", "metric": 7}],
        },
    ]);
    let fields = json!({
        "networkDevices": devices, "cloudInit": {"user": user}, "image": {"cloneMode": "Linked"},
        "hardware": {"machine": "q35"}, "disks": [{"name": "data", "size": "3G", "mountPoint": "/var/cache"}],
    });
    fixture
        .boot("first", spec(fields), &format!("## template: jinja\n#cloud-config\n{bootstrap:#}"))
        .await;

    let machine = fixture.until("pxm/first", is_judged).await;
    assert_contains(&condition(&machine, "Bootstrapped")["message"], "cloud-init has finished");
    let (console, provider_id) =
        (Console::of(&fixture.proxmox, &machine), machine["spec"]["providerID"].as_str().unwrap());
    assert_contains(
        console.run("grep WARNING /var/log/cloud-init.log").await,
        "Invalid cloud-config",
    );

    assert_eq!(
        console.run("cat /order").await,
        format!("user-boot\nbootstrap-boot\nuser-run-bootstrap\n{provider_id}")
    );
    assert_eq!(console.run("cat /mine").await, "{{ not a template }} é\u{1f600}");
    assert_eq!(console.run("echo proxmox://$(cat /sys/class/dmi/id/product_uuid) $(hostname) $(cat /sys/class/net/e*/mtu)").await, format!("{provider_id} first 1400"));
    let root_gib: u32 =
        console.run("df -BG --output=size / | tail -n 1 | tr -d G").await.parse().unwrap();
    assert_eq!(root_gib, 8, "the image has 2");
    assert_eq!(count_writes(&fixture.proxmox, "/clone"), clones + 1);
    assert_contains(console.run("cat /sys/class/dmi/id/product_name").await, "Q35");
    assert_eq!(console.run("lsblk -dnro SERIAL,SIZE | grep capve-").await, "capve-data 3G");
    // The disk has what the image had there.
    let mounted = "lsblk -dnro SERIAL,FSTYPE $(findmnt -no SOURCE /var/cache); ls -d /var/cache/debconf; test ! -e /var/cache/lost+found";
    assert_eq!(console.run(mounted).await, "capve-data ext4\n/var/cache/debconf");
    // The image has brought this NIC up, with another address, before cloud-init ran.
    let addresses = "ip -brief -4 address show $(cat /run/early-nic) | awk '{$1=\"\"; print}'";
    assert_eq!(console.run(addresses).await, "UP 198.18.0.50/24");
    let second = console.run("ip address show second; ip -6 route show dev second").await;
    for part in [
        "mtu 1300",
        "inet6 2001:db8::5/64",
        "2001:db8:7::/48 via 2001:db8::2 proto static metric 7 ",
        "default via 2001:db8::1 proto static metric 2100 ",
    ] {
        assert_contains(&second, part);
    }

    fixture.pretend_joined("first").await;
    console.assert_survives_a_boot_without_the_seed().await;
    assert_eq!(console.run("grep -c run /order").await, "1");
    assert_eq!(console.run(mounted).await, "capve-data ext4\n/var/cache/debconf");
    clean_up(&fixture).await;
}

#[tokio::test]
#[ignore = "boots real guests"]
async fn snippets_reach_a_guest_through_proxmoxs_drive_and_the_next_boot_needs_none() {
    let (fixture, spec) = fixture("snippets").await;
    let host = SnippetHost::start("guests").await.unwrap();
    fixture.create_cluster_with(host.serve(&fixture.proxmox), host.login()).await;
    let bootstrap = json!({"runcmd": ["echo {{ ds.meta_data.provider_id }} > /seen", SUCCEED]});
    fixture
        .boot("snipped", spec(json!({})), format!("## template: jinja\n#cloud-config\n{bootstrap}"))
        .await;
    let machine = fixture.until("pxm/snipped", is_judged).await;
    assert_contains(&condition(&machine, "Bootstrapped")["message"], "cloud-init has finished");
    assert_eq!(host.files(), ["meta 600", "network 600", "user 600"]);
    let console = Console::of(&fixture.proxmox, &machine);
    assert_eq!(console.run("cat /seen").await, machine["spec"]["providerID"]);
    assert_contains(
        console.identity().await,
        machine["status"]["addresses"][1]["address"].as_str().unwrap(),
    );

    fixture.pretend_joined("snipped").await;
    console.assert_survives_a_boot_without_the_seed().await;
    clean_up(&fixture).await;
}

#[tokio::test]
#[ignore = "boots real guests"]
async fn a_vm_boots_from_its_seed_disk_and_so_do_its_copies_once_it_is_gone() {
    let (fixture, spec) = fixture("seed-disk").await;
    let server = json!({"endpoint": fixture.server.url(), "secretRef": {"name": "credentials"}});
    let user_data = "#cloud-config\npackages: [qemu-guest-agent]\nruncmd: [echo once >> /seen, systemctl start qemu-guest-agent]\n";
    let fields = json!({
        "sites": [{"name": "a", "serverRef": server}], "node": "pve1", "vmID": 200,
        "cloudInit": {"userData": user_data},
    });
    let vm = fixture.object(
        &format!("{GROUP}/v1beta1"),
        "ProxmoxVM",
        "vm",
        json!({"spec": spec(fields)}),
    );
    fixture.shell.apply(&[vm]).await.unwrap();
    let vm = fixture.until("pxvm/vm", |vm| vm["status"]["addresses"][0].is_string()).await;
    let proof = "test -f /run/cloud-init/result.json; cat /seen /var/lib/cloud/data/instance-id /etc/ssh/ssh_host_*.pub
                 cat /sys/block/$(basename $(blkid -c /dev/null -o device -t LABEL=cidata))/serial";
    let first_boot = Console::of(&fixture.proxmox, &vm).run(proof).await;
    assert!(
        first_boot.starts_with("once\n") && first_boot.contains("capve.cidata"),
        "{first_boot}"
    );

    let admin =
        async |call: &str, parameters| fixture.proxmox.admin(call, parameters).await.unwrap();
    fixture.patch("pxvm/vm", json!({"spec": {"powerState": "Stopped"}})).await;
    fixture.until_reason("pxvm/vm", "Ready", "VMStopped").await;
    fixture.until("pxvm/vm", |vm| vm["status"]["instanceStatus"] == "stopped").await;
    admin("POST /nodes/pve1/qemu/200/migrate", json!({"target": "pve2"})).await;
    admin("POST /nodes/pve2/qemu/200/clone", json!({"newid": 300, "full": 1})).await;
    admin("POST /nodes/pve2/vzdump", json!({"vmid": 200, "storage": "local"})).await;
    fixture.kubectl("delete pxvm/vm --timeout 10m").await;
    let backups = admin("GET /nodes/pve2/storage/local/content?content=backup", Value::Null).await;
    admin("POST /nodes/pve2/qemu", json!({"vmid": 301, "archive": backups[0]["volid"]})).await;

    for vmid in [301, 300] {
        let console = Console { proxmox: &fixture.proxmox, vm: format!("/nodes/pve2/qemu/{vmid}") };
        admin(&format!("POST {}/status/start", console.vm), json!({})).await;
        assert_eq!(console.run(proof).await, first_boot);
        admin(&format!("POST {}/status/stop", console.vm), json!({})).await;
        admin(&format!("DELETE {}", console.vm), Value::Null).await;
    }
    let archive = backups[0]["volid"].as_str().unwrap().replace('/', "%2F");
    admin(&format!("DELETE /nodes/pve2/storage/local/content/{archive}"), Value::Null).await;
    clean_up(&fixture).await;
}

#[tokio::test]
#[ignore = "boots real guests"]
async fn a_hidden_failure_is_reported_and_a_guest_with_no_agent_boots_and_is_overdue() {
    let (fixture, spec) = fixture("failures").await;
    let failing =
        json!({"runcmd": [format!("false && {SUCCEED}"), "echo a later command that succeeds"]});
    fixture.boot("failing", spec(json!({})), &format!("#cloud-config\n{failing}")).await;
    let no_mirror = json!({"bootcmd": ["rm -f /etc/apt/sources.list"], "runcmd": ["echo the boot went on > /dev/ttyS0"]});
    fixture.boot("agentless", spec(json!({})), &format!("#cloud-config\n{no_mirror}")).await;

    assert_contains(
        fixture.until_reason("pxm/failing", "Bootstrapped", "BootstrapFailed").await,
        "failed in scripts",
    );
    fixture.until_reason("pxm/agentless", "Bootstrapped", "BootstrapOverdue").await;
    let console = labs::real().await.folder.join("logs/console-agentless.log");
    let finished = || async {
        Some(String::from_utf8_lossy(&std::fs::read(&console)?).into_owned())
            .filter(|log| log.contains(" finished at "))
            .context("it boots")
    };
    let log = eventually("the boot", WAIT_TIMEOUT, finished).await.unwrap();
    assert!(log.contains("the boot went on") && !log.contains("Failed to run module"), "{log}");
    assert_eq!(
        condition(&fixture.until_running("agentless").await, "AddressesKnown")["reason"],
        "WaitingForGuestAgent"
    );
    clean_up(&fixture).await;
}

#[tokio::test]
#[ignore = "boots real guests"]
async fn kubeadm_forms_a_cluster_from_a_prepared_image_and_a_worker_needs_no_mirror() -> Result<()>
{
    let lab = labs::real().await;
    // The mirror's web server takes a proxy's requests too.
    let shell = &lab.shell.clone().with([
        ("NODE_HTTP_PROXY", &*GATEWAY.to_string()),
        ("KUBERNETES_BINARIES_URL", "http://only-through-the-proxy.invalid/release"),
        ("REGISTRY_MIRROR", "http://mirror.invalid"),
        ("POD_CIDR", "10.7.0.0/16"),
    ]);
    let generated = shell.run("clusterctl generate cluster real --worker-machine-count 0").await?;
    shell.pipe("kubectl apply -f -", &shell.adapt(&generated)?).await?;
    let until_ready = async |count| {
        eventually("Ready Machines", 2 * WAIT_TIMEOUT, || async {
            let (machines, ours) =
                (shell.list("machines").await?, shell.list("proxmoxmachines").await?);
            let is_up = |machine: &&Value| {
                machine["status"]["phase"] == "Running"
                    && condition(machine, "Ready")["status"] == "True"
            };
            for bootstrapped in ours.iter().map(|machine| condition(machine, "Bootstrapped")) {
                assert_ne!(
                    bootstrapped["reason"], "BootstrapFailed",
                    "{}",
                    bootstrapped["message"]
                );
            }
            for ready in ours.iter().map(|machine| condition(machine, "Ready")) {
                assert_ne!(ready["reason"], "PreparationFailed", "{}", ready["message"]);
            }
            let ready: Vec<_> =
                machines.iter().map(|machine| condition(machine, "Ready")).collect();
            ensure!(machines.iter().filter(is_up).count() == count, "{ready:#?}");
            ensure!(ours.iter().all(|machine| {
                ["AddressesKnown", "Bootstrapped"]
                    .iter()
                    .all(|kind| condition(machine, kind)["status"] == "True")
            }));
            Ok(ours)
        })
        .await
    };
    until_ready(1).await?;

    let mirror = lab.mirror.as_ref().unwrap();
    let fetched = mirror.traffic();
    mirror.set_on(false);
    shell.run("kubectl scale machinedeployment real-md-0 --replicas 1").await?;
    let ours = until_ready(2).await?;
    assert_eq!(mirror.traffic(), fetched, "the worker has asked the mirror");
    mirror.set_on(true);

    let workload = shell.workload("real").await?;
    for machine in &ours {
        let node = eventually("the Node", 300, || async {
            workload.get(&format!("node {}", machine["metadata"]["name"].as_str().unwrap())).await
        })
        .await?;
        assert_eq!(node["spec"]["providerID"], machine["spec"]["providerID"]);
        assert_eq!(
            node["spec"]["providerID"],
            format!("proxmox://{}", node["status"]["nodeInfo"]["systemUUID"].as_str().unwrap())
        );
        assert_eq!(
            node["status"]["nodeInfo"]["kubeletVersion"],
            shell.variables["KUBERNETES_VERSION"]
        );
        // Neither the control plane's address nor the pod bridge's is among ours.
        assert_eq!(
            machine["status"]["addresses"].as_array().unwrap()[1..],
            node["status"]["addresses"].as_array().unwrap()[..1]
        );
    }
    let [control_plane, worker] =
        [&ours[0], &ours[1]].map(|machine| Console::of(&lab.proxmox, machine));
    assert_contains(
        control_plane.run("cat /root/kube-vip.yaml").await,
        "path: /etc/kubernetes/super-admin.conf",
    );
    for file in ["/etc/machine-id", "/etc/ssh/ssh_host_ed25519_key.pub"] {
        let read = format!("grep -Eo '[^ ]{{32,}}' {file} | head -n 1 | grep .");
        assert_ne!(control_plane.run(&read).await, worker.run(&read).await, "{file}");
    }
    let leftovers =
        "ls /var/lib/cloud/instances | wc -l; ls /var/log/journal | wc -l; ls /var/lib/capve";
    assert_eq!(
        worker.run(leftovers).await,
        "1\n1\ninstall-agent.sh\ninstall-kubernetes.sh\npull-images.sh"
    );

    let own_address = ours[0]["status"]["addresses"][1]["address"].as_str().unwrap();
    assert!(own_address.starts_with("198.18.0.2"), "{own_address} is not from the pool");
    assert_contains(
        control_plane.run("pgrep -a kubelet").await,
        &format!("--node-ip {own_address} "),
    );
    assert_eq!(control_plane.run("! grep -ri _proxy /etc/kubernetes/manifests").await, "");
    assert_contains(worker.run("cat /etc/cni/net.d/*").await, "10.7.0.0/16");

    let worker_name = ours[1]["metadata"]["name"].as_str().unwrap();
    let run_pod = async |name: &str| {
        let container =
            json!({"name": "a", "image": BUSYBOX, "command": ["busybox", "echo", "hello"]});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"containers": [container], "restartPolicy": "Never"}});
        eventually("a pod", WAIT_TIMEOUT, || async {
            workload.apply(std::slice::from_ref(&pod)).await?;
            ensure!(workload.run(&format!("kubectl logs {name}")).await? == "hello\n");
            ensure!(workload.get(&format!("pod {name}")).await?["spec"]["nodeName"] == worker_name);
            Ok(())
        })
        .await
    };
    run_pod("before").await?;
    workload.run("kubectl run pulled --image registry.invalid/app:1").await?;
    let pulls = "journalctl -u containerd | grep 'host=mirror.invalid'";
    assert_contains(worker.run(pulls).await, "http.StatusNotFound");
    worker.assert_survives_a_boot_without_the_seed().await;
    run_pod("after").await?;
    assert_eq!(worker.run(INSTALL_FOR_1_38).await, "containerd v2.2.1\nstarted");
    run_pod("replaced").await?;

    shell.run("kubectl delete cluster real --timeout 10m").await?;
    assert_nothing_left(&lab.proxmox);
    Ok(())
}
