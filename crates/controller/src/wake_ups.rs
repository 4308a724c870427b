//! Lets one controller ask for a reconcile of another's object.

use std::collections::HashMap;

use capve_runtime::Object;
use capve_vm::Owner;
use futures::{
    Stream, StreamExt,
    channel::mpsc::{UnboundedSender, unbounded},
};
use kube::runtime::reflector::ObjectRef;
use parking_lot::Mutex;

/// The way to the controller of each kind that owns VMs, by the kind's name.
#[derive(Default)]
pub struct WakeUps(Mutex<HashMap<String, UnboundedSender<Owner>>>);

impl WakeUps {
    pub fn wake(&self, owner: &Owner) {
        if let Some(sender) = self.0.lock().get(&owner.kind) {
            let _ = sender.unbounded_send(owner.clone());
        }
    }

    pub(crate) fn of_kind<K: Object>(&self) -> impl Stream<Item = ObjectRef<K>> + use<K> {
        let (sender, owners) = unbounded();
        self.0.lock().insert(K::kind(&()).into(), sender);
        owners.map(|owner: Owner| ObjectRef::new(&owner.name).within(&owner.namespace))
    }
}
