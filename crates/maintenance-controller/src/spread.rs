//! Notices control plane machines that share a node, and required rules that are broken.

use std::collections::HashMap;

use capve_controller::Context;
use capve_site::intervals::POLL_INTERVAL;

/// Judges the lists of guests that others have read, so it costs no call. It never ends.
pub async fn watch(context: &Context) {
    let mut judged = HashMap::new();
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        for site in context.sites.in_use() {
            let (Some((identity, _)), Some(inventory)) =
                (site.reader.known_site(), site.reader.known_inventory())
            else {
                continue;
            };
            // Other credentials may have brought a later list.
            if judged.get(&identity).is_some_and(|asked| *asked > inventory.asked) {
                continue;
            }
            judged.insert(identity, inventory.asked);
            for owner in
                context.violations.replace(identity, site.placer.violations(identity, &inventory))
            {
                context.wake_ups.wake(&owner);
            }
        }
    }
}
