//! The commands behind `make generate`, `make repository` and `make release`. Run it in the checkout's root.

use std::path::{Path, PathBuf};

use capve_manifests::{PROVIDER, generated, release, write};
use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Rewrite the CRDs, their reference and the cluster templates from their sources
    Generate,
    /// Write a clusterctl repository, a clusterctl configuration that names it, and checksums
    Release {
        /// The manager's image, with its registry and tag
        #[arg(long)]
        image: String,
        /// A static build of `capve`, to ship by itself and as that image
        #[arg(long)]
        program: Option<PathBuf>,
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
        Command::Release { image, program, out } => {
            release::assemble(checkout, &std::path::absolute(&out)?, &image, program.as_deref())?;
            let out = out.display();
            println!("Next:");
            if program.is_some() {
                println!(
                    "  skopeo copy oci-archive:{out}/{} docker://{image}",
                    release::IMAGE_FILE
                );
            }
            println!(
                "  clusterctl init --config {out}/clusterctl.yaml --infrastructure {PROVIDER}"
            );
        }
    }
    Ok(())
}
