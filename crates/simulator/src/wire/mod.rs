//! HTTP as pveproxy speaks it (`PVE::APIServer::AnyEvent`).

pub mod multipart;
pub mod request;
pub mod response;
