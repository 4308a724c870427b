//! Has a builder made for a prepared image that a site lacks, and says how it is doing. A builder is
//! a ProxmoxVM like any other, so it is placed, counted and destroyed as they are.

use std::{collections::HashMap, time::Duration};

use capve_api::{
    ProxmoxVM,
    conditions::{ConditionType, Reason},
    keys,
};
use capve_diagnosis::ConditionDetail;
use capve_driver::{Progress, Report};
use capve_proxmox::NodeName;
use capve_runtime::{Change, Object};
use capve_scheduler::Storages;
use capve_site::{Error, Site, SourceError, intervals::POLL_INTERVAL};
use capve_spec::{CommonSpec, ResolvedFailureDomain};
use capve_vm::{Build, BuildPhase, NewVm, PreparedImage, Source};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{Conditions, Context, claim};

const NAME_PREFIX: &str = "capve-build-";

/// How many builds in a row have failed under each builder's namespace and name, and why the last did.
#[derive(Default)]
pub struct BuildFailures(Mutex<HashMap<(String, String), (u32, String)>>);

impl BuildFailures {
    pub fn note(&self, builder: &ProxmoxVM, count: u32, cause: &str) {
        self.0.lock().insert(key(builder), (count, cause.to_owned()));
    }

    pub fn forget(&self, builder: &ProxmoxVM) {
        self.0.lock().remove(&key(builder));
    }

    fn of(&self, builder: &ProxmoxVM) -> Option<(u32, String)> {
        self.0.lock().get(&key(builder)).cloned()
    }
}

fn key(builder: &ProxmoxVM) -> (String, String) {
    (builder.namespace_name().to_owned(), builder.name_any())
}

/// The build that `object` is the builder of, if it is one.
pub fn build_of(object: &ProxmoxVM) -> Option<Build> {
    let build: Build = serde_json::from_str(object.annotations().get(keys::BUILD)?).ok()?;
    // These two end up in a VM's name and notes.
    let is_plain =
        |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || ".+-".contains(c));
    let is_sound =
        is_plain(&build.installation) && build.kubernetes_version.as_deref().is_none_or(is_plain);
    (is_sound && object.name_any().starts_with(NAME_PREFIX)).then_some(build)
}

/// Whether `change` is to a builder that `object` may be waiting for.
pub fn concerns(change: &Change<ProxmoxVM>, object: &impl Object) -> bool {
    change.object.annotations().contains_key(keys::BUILD)
        && change.object.namespace_name() == object.namespace_name()
}

/// The place of a VM for which `report` shows that no copy of its prepared image is within reach.
pub fn unprepared_place(report: &Report) -> Option<(&NodeName, &Storages)> {
    let is_unprepared = report.progress == Progress::Failed(Error::Source(SourceError::Unprepared));
    let claim = report.claim.as_ref().filter(|_| is_unprepared)?;
    Some((&claim.node, claim.storages.as_ref()?))
}

/// An object's need for the image of its new VM.
pub struct ImageRequest<'a, K> {
    pub context: &'a Context,
    pub site: &'a Site,
    pub object: &'a K,
    pub common: &'a CommonSpec,
    pub domain: &'a ResolvedFailureDomain,
    pub new_vm: &'a NewVm,
}

impl<K: Object> ImageRequest<'_, K> {
    /// Fails with the state of the build until the site has the image, if that is a prepared one. The
    /// object should take no room and no address before, as its builder needs both.
    ///
    /// With a `place`, no copy of the image can get there, so it is built there.
    pub async fn require(
        &self,
        place: Option<(&NodeName, &Storages)>,
    ) -> Result<(), ConditionDetail> {
        let Source::Prepared(image) = &self.new_vm.source else { return Ok(()) };
        // The builder comes first: one that ends between the two has then left its base.
        let builder = self.context.vms.get(self.object.namespace_name(), &self.name(image).await?);
        let max_age = match &builder {
            Some(builder) if !builder.is_deleting() => POLL_INTERVAL,
            _ => Duration::ZERO,
        };
        let installation = &self.new_vm.installation;
        if place.is_none() && self.site.images.is_prepared(installation, &image.id, max_age).await?
        {
            return Ok(());
        }
        Err(match builder {
            Some(builder) => self.describe(&builder),
            None => self.create(image, place).await?,
        })
    }

    /// The builder's name. It is the same for all who need the image here, so there is only one.
    async fn name(&self, image: &PreparedImage) -> Result<String, ConditionDetail> {
        let site = self.site.reader.identity().await?;
        let digest = Sha256::digest(format!("{site} {} {}", self.new_vm.installation, image.id));
        Ok(format!("{NAME_PREFIX}{}", hex::encode(&digest[..6])))
    }

    async fn create(
        &self,
        image: &PreparedImage,
        place: Option<(&NodeName, &Storages)>,
    ) -> Result<ConditionDetail, ConditionDetail> {
        let Self { context, object, .. } = *self;
        let spec = self.common.builder(image, self.domain, place)?;
        let mut builder = ProxmoxVM::new(&self.name(image).await?, spec);
        builder.metadata.namespace = object.namespace();
        let build = Build {
            recipe: image.recipe.clone(),
            installation: self.new_vm.installation.clone(),
            kubernetes_version: image.preparation.kubernetes_version.clone(),
            requester: claim::owner(object),
            timeout_seconds: image.preparation.timeout.as_secs(),
            earlier_failures: context.build_failures.of(&builder).map_or(0, |(count, _)| count),
            phase: BuildPhase::Starting,
            since: context.sites.now(),
        };
        builder.annotations_mut().insert(keys::BUILD.to_owned(), json!(build).to_string());
        // No Cluster pauses it, so during a move two managers would drive it.
        builder.annotations_mut().insert(keys::capi::BLOCK_MOVE.to_owned(), String::new());
        for key in [keys::NODE_REGEX, keys::VMID_RANGE, keys::VMID_REGEX] {
            if let Some(value) = object.annotations().get(key) {
                builder.annotations_mut().insert(key.to_owned(), value.clone());
            }
        }
        if let Some(filter) = &context.scope.watch_filter {
            builder.labels_mut().insert(keys::capi::WATCH_FILTER.to_owned(), filter.clone());
        }
        let api = Api::<ProxmoxVM>::namespaced(context.client.clone(), object.namespace_name());
        match api.create(&Default::default(), &builder).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {}
            made => drop(made?),
        }
        Ok(self.describe(&builder))
    }

    fn describe(&self, builder: &ProxmoxVM) -> ConditionDetail {
        let name = builder.name_any();
        let failed = |message| ConditionDetail::new(Reason::PreparationFailed, message);
        let Some(build) = build_of(builder) else {
            return failed(format!(
                "ProxmoxVM {name} has the name of the image's builder; delete it"
            ));
        };
        if let BuildPhase::Failed(cause) = &build.phase {
            let minutes = build.pause().as_secs() / 60;
            return failed(format!(
                "the image could not be prepared: {cause}; it is tried again after {minutes} min, or at once if you delete ProxmoxVM {name}"
            ));
        }
        if let Some(ConditionDetail { reason, message }) = fault_of(builder) {
            let message =
                format!("ProxmoxVM {name}, which prepares the image, is held up: {message}");
            return ConditionDetail::new(reason, message);
        }
        let at_work = format!("ProxmoxVM {name} is preparing the image");
        match self.context.build_failures.of(builder) {
            Some((_, cause)) => failed(format!("{at_work} again; the last try failed: {cause}")),
            None => ConditionDetail::new(Reason::PreparingImage, at_work),
        }
    }
}

/// What the builder's own status says is wrong.
fn fault_of(builder: &ProxmoxVM) -> Option<ConditionDetail> {
    let conditions = &builder.status.as_ref()?.conditions;
    let reconciled = Conditions::find(conditions, ConditionType::Reconciled)?;
    let detail = ConditionDetail::new(reconciled.reason.parse().ok()?, &reconciled.message);
    // A pool with no address left is not a fault, but nothing else would tell of it.
    let is_telling = detail.is_fault() || detail.reason == Reason::WaitingForAddress;
    (reconciled.status == "False" && is_telling).then_some(detail)
}
