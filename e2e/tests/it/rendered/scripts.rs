//! The templates' scripts, in a folder that stands for a guest, with stubs for its programs.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Command, Stdio},
};

use crate::support::{assert_contains, labs};

struct Guest(PathBuf);

impl Guest {
    fn new(settings: &str) -> Self {
        let guest = Self(labs::folder(&format!("scripts/{}", uuid::Uuid::new_v4())));
        for name in [
            "settings.sh",
            "configure-containerd.sh",
            "install-cni.sh",
            "set-node-ip.sh",
            "pull-images.sh",
        ] {
            let script = fs::read_to_string(labs::checkout().join("templates/src").join(name));
            let relative = script.unwrap().replace("/etc/", "./etc/").replace("/run/", "./");
            guest.write(&format!("etc/capve/{name}"), &relative);
        }
        guest.write("etc/capve/settings", settings);
        guest.write("log", "");
        // No test may reach a network, or wait.
        for program in ["curl", "kubectl", "systemctl", "ip", "sleep"] {
            guest.stub(program, "");
        }
        guest
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.join(path)).unwrap_or_default()
    }

    /// Defines `program` as a shell function.
    fn stub(&self, program: &str, body: &str) {
        self.write("stubs", &format!("{}{program}() {{ :\n{body}\n}}\n", self.read("stubs")));
    }

    /// Whether the script succeeded.
    fn run(&self, script: &str, arguments: &str) -> bool {
        let line = format!("set -- {arguments}; . ./stubs; . ./etc/capve/{script}");
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &line]).current_dir(&self.0).env_clear().env("PATH", "/usr/bin:/bin");
        command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success()
    }
}

#[test]
fn the_kubelet_gets_its_own_address_wherever_the_endpoints_is_listed() {
    let plain = "KUBELET_KUBEADM_ARGS=\"--provider-id=a\"\n";
    let with = |address: &str| plain.replace("\"--", &format!("\"--node-ip {address} --"));
    let users = plain.replace("\"--", "\"--node-ip=198.51.100.7 --");
    for (endpoint, listed, before, after) in [
        ("192.0.2.10", "192.0.2.10/24 192.0.2.100/24", plain, &*with("192.0.2.100")),
        ("api.example", "192.0.2.10/32 192.0.2.7/24", plain, &with("192.0.2.7")),
        ("192.0.2.10", "192.0.2.8/24", &with("192.0.2.7"), &with("192.0.2.8")),
        ("192.0.2.10", "192.0.2.10/32", &with("192.0.2.7"), &with("192.0.2.7")),
        ("192.0.2.10", "192.0.2.7/24", &users, &users),
    ] {
        let guest = Guest::new("");
        let answers = format!(
            "case \"$2 $3\" in '-4 route') echo default via 192.0.2.1 dev ens18 proto dhcp ;;
             '-4 address') printf '2: ens18 inet %s scope global\\n' {listed} ;; esac"
        );
        guest.stub("ip", &answers);
        guest.write("flags", before);
        assert!(guest.run("set-node-ip.sh", &format!("{endpoint} flags")));
        assert_eq!(guest.read("flags"), after);
    }
}

#[test]
fn containerd_gets_the_proxy_and_the_mirror_as_text() {
    let guest = Guest::new(
        "http_proxy=me:$(a)'b@proxy.example:3128\r\nno_proxy=a.example, b.example\nregistry_mirror=https://mirror.example \n",
    );
    assert!(guest.run("configure-containerd.sh", ""));
    let variables = guest.read("etc/capve/proxy.env");
    assert_contains(&variables, "https_proxy=http://me:$(a)'b@proxy.example:3128\n");
    assert_contains(&variables, ",a.example,b.example\n");
    let hosts = guest.read("etc/containerd/certs.d/_default/hosts.toml");
    assert_contains(hosts, r#"[host."https://mirror.example"]"#);

    let portless = Guest::new("http_proxy=http://proxy.example/\n");
    assert!(portless.run("configure-containerd.sh", ""));
    assert_contains(portless.read("etc/capve/proxy.env"), "=http://proxy.example:80\n");

    let plain = Guest::new("http_proxy= \nno_proxy= \nregistry_mirror= \n");
    assert!(plain.run("configure-containerd.sh", ""));
    assert_eq!(fs::read_dir(plain.0.join("etc")).unwrap().count(), 1);
}

#[test]
fn the_cni_is_applied_only_to_a_cluster_that_is_known_to_have_none() {
    let applied = "Network: 10.7.0.0/16\n";
    for (url, nodes, succeeds, log) in [
        ("https://cni.example", "echo False False", true, applied),
        ("https://cni.example", "[ -f failed ] || { : >failed; return 1; }", true, applied),
        ("https://cni.example", "echo False True", true, ""),
        ("https://cni.example", "return 1", false, ""),
        ("None", "echo False", true, ""),
    ] {
        let guest = Guest::new(&format!("cni_url={url}\n"));
        guest.stub("curl", "echo Network: 10.244.0.0/16 >\"$5\"");
        let answers = format!(
            "case \"$4\" in nodes) {nodes} ;; configmap) echo '  podSubnet: fd00::/48,10.7.0.0/16' ;; *) cat >>log ;; esac"
        );
        guest.stub("kubectl", &answers);
        assert_eq!(
            (guest.run("install-cni.sh", ""), &*guest.read("log")),
            (succeeds, log),
            "{nodes}"
        );
    }
}

#[test]
fn the_images_of_kubeadm_and_of_an_add_on_in_any_style_are_pulled() {
    let pull = |settings: &str, ctr: &str| {
        let guest = Guest::new(settings);
        let manifest = "  - image: 'a.example/block:1'\r\n# image: comment\n{\"image\":\"team/json\",\"b\":{image: flow:2}}\n  image:\n";
        guest.write("manifest", manifest);
        guest.stub("curl", "cp manifest cni.yaml");
        guest.stub("kubeadm", "echo \"$7/etcd:3\"");
        guest.stub("containerd", "echo '  sandbox_image = \"a.example/pause:3\"'");
        guest.stub("ctr", ctr);
        guest.run("pull-images.sh", "v1.36.3 vip").then(|| guest.read("capve-pulls"))
    };
    let remote = "cni_url=https://a.example/cni.yaml";
    let all = "a.example/block:1\na.example/pause:3\ndocker.io/library/flow:2\ndocker.io/library/vip:latest\ndocker.io/team/json:latest\nregistry.k8s.io/etcd:3\n";
    assert_eq!(pull(remote, "").unwrap(), all);
    assert_eq!(pull(remote, "echo pull access denied >&2; return 1").unwrap(), all);
    assert_eq!(pull(remote, "echo connection refused >&2; return 1"), None);
    assert_eq!(
        pull("cni_url=file:///cni.yaml\nimage_repository=own.example", "").unwrap(),
        "a.example/pause:3\ndocker.io/library/vip:latest\nown.example/etcd:3\n"
    );
}
