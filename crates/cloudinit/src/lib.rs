//! Renders user-data, meta-data and network-config, and packs them as a NoCloud seed.
//!
//! This crate is internal to CAPVE and offers no stable interface.

mod document;
mod iso;
mod meta_data;
mod network;
mod result;
mod user_data;

pub use iso::IsoError;
pub use meta_data::MetaData;
pub use network::{Addressing, Network};
pub use result::{RESULT_FILE, failed_modules};
pub use user_data::{Bootstrap, CloudConfig};

/// Everything that a guest is told at its first boot.
pub struct Seed<'a> {
    pub bootstrap: &'a Bootstrap,
    /// The user's own cloud-config, which goes before the bootstrap data.
    pub user_config: &'a CloudConfig,
    pub meta_data: MetaData<'a>,
    pub network: &'a Network,
    /// The address of the NIC that `network` is for.
    pub mac: String,
}

impl Seed<'_> {
    /// The files of the seed, by name.
    pub fn files(&self) -> [(&'static str, Vec<u8>); 3] {
        [
            ("meta-data", self.meta_data.render().into()),
            ("network-config", self.network.render(&self.mac).into()),
            ("user-data", user_data::render(self.bootstrap, self.user_config)),
        ]
    }

    /// The files as a CD-ROM image. It holds the time of its making, so no two are equal.
    pub fn iso(&self) -> Result<Vec<u8>, IsoError> {
        iso::pack(self.files())
    }
}
