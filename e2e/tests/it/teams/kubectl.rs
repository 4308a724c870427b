//! Two teams on one site, set up by the manual's commands, with a real API server and its RBAC.

use anyhow::Result;
use capve_e2e::{Shell, documents, proxmox::Proxmox, pveum::paste};
use capve_simulator::Server;

use super::*;
use crate::support::{
    CLOUD_CONFIG, assert_contains, assert_nothing_left, fixture::Fixture, labs, proxmox,
    reader::Reader,
};

struct Team {
    fixture: Fixture,
    token_secret: String,
    vlan: u32,
}

impl Team {
    /// Follows the manual for the team `name`.
    async fn set_up(
        shell: &Shell,
        proxmox: &Proxmox,
        name: &'static str,
        vlan: u32,
    ) -> Result<Self> {
        let server = Server::start(proxmox.simulator.clone(), 0).await?;
        let token = format!("capve-{name}@pve!manager");
        let role = shell.run(&format!("capve role --pool {name} --user capve-{name}@pve")).await?;
        paste(&proxmox.simulator, &role)?;
        let token_secret = proxmox.simulator.add_token(&token);
        let shell = shell.clone().with(proxmox.variables(&server.url())).with([
            ("TEAM", name),
            ("VLAN", &vlan.to_string()),
            ("VMIDS", &format!("{vlan}00-{vlan}99")),
            (keys::TOKEN_ID, &token),
            (keys::TOKEN_SECRET, &token_secret),
        ]);
        assert_contains(
            Reader::new(name, &shell)?.follow("security", "Several teams").await?,
            &role,
        );
        let filter = labs::SHARED_FILTER;
        shell
            .run(&format!("kubectl label pxid {name} {}={filter}", keys::capi::WATCH_FILTER))
            .await?;
        let fixture = Fixture { shell, namespace: name, proxmox: proxmox.clone(), server, filter };
        fixture.until_reason(&format!("pxid/{name}"), "Schedulable", "AsExpected").await;
        Ok(Self { fixture, token_secret, vlan })
    }

    /// Runs kubectl as a member of the team, with `objects` on its input.
    async fn kubectl(&self, arguments: &str, objects: &[Value]) -> Result<String> {
        let name = self.fixture.namespace;
        let line = format!("kubectl --as member --as-group {name} {arguments}");
        self.fixture.shell.pipe(&line, &documents(objects)).await
    }

    fn object(&self, kind: &str, name: &str, spec: Value) -> Value {
        self.fixture.object(&format!("{GROUP}/v1beta1"), kind, name, json!({"spec": spec}))
    }

    /// A ProxmoxVM on the team's VLAN, with `fields` in its spec.
    fn vm(&self, name: &str, fields: Value) -> Value {
        let site = json!({"name": "a", "identityRef": {"name": self.fixture.namespace}});
        let mut spec = json!({"sites": [site], "hardware": {"networkDevice": {"tag": self.vlan}}});
        merge(&mut spec, fields);
        self.object("ProxmoxVM", name, spec)
    }

    async fn make_machine_and_vm(&self) -> Result<()> {
        let fixture = &self.fixture;
        let infrastructure = json!({"apiGroup": GROUP, "kind": "ProxmoxCluster", "name": "c"});
        let cluster = json!({"spec": {"infrastructureRef": infrastructure}});
        let bootstrap = json!({"stringData": {"value": CLOUD_CONFIG}});
        let mut objects = vec![
            fixture.object("v1", "Secret", "bootstrap", bootstrap),
            self.object("ProxmoxCluster", "c", json!({"identityRef": {"name": fixture.namespace}})),
            fixture.object("cluster.x-k8s.io/v1beta2", "Cluster", "c", cluster),
        ];
        let nic = json!({"hardware": {"networkDevice": {"tag": self.vlan}}});
        objects.extend(fixture.machine("m", nic));
        objects.push(self.vm("v", json!({})));
        self.kubectl("apply -f -", &objects).await?;
        fixture.until_running("m").await;
        fixture.until_reason("pxvm/v", "Reconciled", "AsExpected").await;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn two_teams_share_a_site_and_neither_gets_a_token_or_the_others_vms() -> Result<()> {
    let (shell, proxmox) = (&labs::shared().await.0.shell, proxmox(three_nodes()));
    let red = Team::set_up(shell, &proxmox, "red", 10).await?;
    let blue = Team::set_up(shell, &proxmox, "blue", 20).await?;
    tokio::try_join!(red.make_machine_and_vm(), blue.make_machine_and_vm())?;
    let mut of_blue = proxmox.simulator.vms();
    of_blue.retain(|vm| (2000..2100).contains(&vm.vmid));
    assert_eq!(of_blue.len(), 2);

    for command in [
        "get secret red -n capve-system",
        "get secret blue -n capve-system",
        "get secrets -n blue",
        "delete pxvm v -n blue",
        "annotate pxid red a=b",
        "label namespace red a=b",
    ] {
        assert_contains(red.kubectl(command, &[]).await.unwrap_err(), "Forbidden");
    }
    // An endpoint of red's own goes with no identity, and gets no identity's Secret.
    let own_server = json!({"endpoint": red.fixture.server.url(), "secretRef": {"name": "blue", "namespace": "capve-system"}});
    let both = red.vm(
        "both",
        json!({"sites": [{"name": "a", "identityRef": {"name": "red"}, "serverRef": own_server}]}),
    );
    assert_contains(
        red.kubectl("apply -f -", &[both]).await.unwrap_err(),
        "either serverRef or identityRef",
    );

    let victim = json!({"vmID": of_blue[0].vmid, "name": of_blue[0].config["name"]});
    let attempts = [
        (
            "secret",
            json!({"sites": [{"name": "a", "serverRef": own_server}]}),
            "InvalidCredentials",
        ),
        (
            "identity",
            json!({"sites": [{"name": "a", "identityRef": {"name": "blue"}}]}),
            "NamespaceNotAllowed",
        ),
        ("adopt", json!({"adopt": victim}), "AdoptionRefused"),
        ("copy", json!({"copyOf": victim}), "OutOfBounds"),
        ("template", json!({"image": {"template": victim}}), "OutOfBounds"),
        ("vmid", json!({"vmID": 2099}), "OutOfBounds"),
        ("pool", json!({"pool": "blue"}), "OutOfBounds"),
        ("vlan", json!({"hardware": {"networkDevice": {"tag": 20}}}), "OutOfBounds"),
        ("large", json!({"hardware": {"cpu": 61}}), "QuotaExceeded"),
    ];
    red.kubectl("apply -f -", &attempts.clone().map(|(name, fields, _)| red.vm(name, fields)))
        .await?;
    for (name, _, reason) in attempts {
        red.fixture.until_reason(&format!("pxvm/{name}"), "Reconciled", reason).await;
    }
    let readable = red.kubectl("get -n red pxc,pxm,pxvm,secrets,events -o yaml", &[]).await?;
    assert!(!readable.contains(&red.token_secret) && !readable.contains(&blue.token_secret));

    // With no access left, red can still delete what it has.
    red.fixture.patch("pxid/red", json!({"spec": {"allowedNamespaces": null}})).await;
    red.fixture.until_reason("pxc/c", "Ready", "NamespaceNotAllowed").await;
    red.kubectl("delete -n red cluster,pxvm --all --timeout 10m", &[]).await?;
    assert_eq!(proxmox.simulator.vms(), of_blue);

    blue.kubectl("delete -n blue cluster,pxvm --all --timeout 10m", &[]).await?;
    assert_nothing_left(&proxmox);
    shell.run("kubectl delete pxid red blue --timeout 10m").await?;
    shell
        .run("kubectl wait secret/red secret/blue -n capve-system --for delete --timeout 10m")
        .await
        .map(drop)
}
