//! Checks against definitions that others publish and we may not ship. They need `CAPVE_TEST_DATA`.

mod cappx;
mod migration;
mod proxmox;
mod recorded;

fn read(file: &str) -> String {
    let folder =
        std::env::var("CAPVE_TEST_DATA").expect("set CAPVE_TEST_DATA; see docs/contributing.md");
    std::fs::read_to_string(format!("{folder}/{file}")).unwrap()
}
