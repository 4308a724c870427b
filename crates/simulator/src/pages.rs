//! The simulator's own pages under `/_sim`, which Proxmox does not have.

use bytes::Bytes;
use http::{Method, Request, Response};
use serde_json::json;

use crate::{
    Simulator,
    error::{ApiError, Result, die},
    wire::{request::unescape, response},
};

impl Simulator {
    pub(crate) async fn inspect(&self, request: &Request<Bytes>) -> Response<Bytes> {
        let path = unescape(request.uri().path());
        if path == "/_sim/requests" {
            return response::json(&json!(*self.log.lock()));
        }
        if path == "/_sim/tasks" {
            return response::json(&json!(self.tasks()));
        }
        if path == "/_sim/faults" && request.method() == Method::POST {
            let fault = serde_json::from_slice(request.body()).map_err(|error| error.to_string());
            return match fault.and_then(|fault| self.inject(fault)) {
                Ok(()) => response::json(&json!({"data": null})),
                Err(problem) => response::failure(&ApiError::new(400, problem)),
            };
        }
        if let Some((node, action)) =
            path.strip_prefix("/_sim/nodes/").and_then(|rest| rest.split_once('/'))
            && request.method() == Method::POST
        {
            return match self.act_on_node(node, action).await {
                Ok(()) => response::json(&json!({"data": null})),
                Err(error) => response::failure(&ApiError::new(400, error.message)),
            };
        }
        let volume = path.strip_prefix("/_sim/volumes/").and_then(|rest| rest.split_once('/'));
        match volume.and_then(|(node, volid)| self.file(node, volid)) {
            Some(bytes) => Response::new(bytes),
            None => response::failure(&ApiError::new(404, format!("no such file '{path}'"))),
        }
    }

    async fn act_on_node(&self, node: &str, action: &str) -> Result<()> {
        self.state.lock().node(node)?;
        match action {
            "down" => self.cut_power(node).await,
            "up" => self.boot(node),
            "enter-maintenance" => self.set_maintenance(node, true),
            "leave-maintenance" => self.set_maintenance(node, false),
            _ => die!(
                "no such action '{action}'; use down, up, enter-maintenance or leave-maintenance"
            ),
        }
        Ok(())
    }
}
