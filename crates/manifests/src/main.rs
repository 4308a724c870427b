//! The commands behind `make generate` and `make repository`. Run it in the checkout's root.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use capve_manifests::{PROVIDER, VERSION, generated, write, write_repository};
use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Rewrite the CRDs and cluster templates from their sources
    Generate,
    /// Write a clusterctl repository, and a clusterctl configuration that names it
    Repository {
        /// The manager's image, with its registry and tag
        #[arg(long)]
        image: String,
        #[arg(long, default_value = "dist")]
        out: PathBuf,
    },
}

fn main() -> anyhow::Result<()> {
    let checkout = Path::new(".");
    match Command::parse() {
        Command::Generate => {
            generated(checkout)?.iter().try_for_each(|(path, text)| write(path, text))?
        }
        Command::Repository { image, out } => {
            let is_qualified = image.split_once('/').is_some_and(|(_, name)| name.contains(':'));
            ensure!(
                is_qualified,
                "IMAGE must name a registry and a tag, as in registry.example/capve:{VERSION}"
            );
            let components = write_repository(checkout, &std::path::absolute(&out)?, &image)?;
            let config = out.join("clusterctl.yaml");
            let provider = format!(
                "  - name: {PROVIDER}\n    type: InfrastructureProvider\n    url: {components:?}\n"
            );
            write(&config, &format!("providers:\n{provider}"))?;
            println!(
                "Next: clusterctl init --config {} --infrastructure {PROVIDER}",
                config.display()
            );
        }
    }
    Ok(())
}
