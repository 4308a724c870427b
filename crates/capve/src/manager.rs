//! `capve manager`.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context as _;
use capve_controller::{Context, Scope, orphans, secret_finalizer};
use capve_site::Sites;
use clap::Args;
use futures::{FutureExt, future::OptionFuture};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    diagnostics, installation, leader::Election, listen_address, logging, probes::Probes,
    provider_conflict, scheduler_config,
};

/// How long reconciles under way get to end. Cutting one short is safe, and costs the next manager time.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(8);

#[derive(Args)]
pub struct Options {
    /// Handle only the objects in this namespace [default: all]
    #[arg(long)]
    namespace: Option<String>,
    /// Handle only the objects whose label cluster.x-k8s.io/watch-filter has this value
    #[arg(long, value_name = "VALUE")]
    watch_filter: Option<String>,
    /// Act only while holding a Lease, so that several managers can stand by
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set)]
    leader_elect: bool,
    /// Where to serve /healthz and /readyz; ":PORT" is every interface
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9440", value_parser = listen_address::parse)]
    health_addr: SocketAddr,
    #[command(flatten)]
    diagnostics: diagnostics::Options,
    #[command(flatten)]
    scheduler: scheduler_config::Options,
    /// How long a guest may take to become a Node before its Bootstrapped condition says overdue
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = crate::duration::parse)]
    bootstrap_timeout: Duration,
    #[command(flatten)]
    logging: logging::Options,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    logging::start(&options.logging);
    let shutdown = shutdown_signal()?.boxed().shared();
    let scheduler = options.scheduler.load()?;
    let client = capve_runtime::kubernetes::default_client()
        .await
        .context("cannot find a Kubernetes cluster; set KUBECONFIG")?;

    let given = |value: Option<String>| value.filter(|value| !value.is_empty());
    let namespace = given(options.namespace);
    let watch_filter = given(options.watch_filter);
    let installation = installation::identify(&client, &namespace, &watch_filter).await?;
    let scope = Scope { namespace, watch_filter, installation };
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        scope.namespace,
        scope.watch_filter,
        scope.installation,
        "starting"
    );
    let context = Arc::new(Context::start(client.clone(), &scope, Sites::new(scheduler)));
    let probes = Probes::serve(options.health_addr).await?;
    diagnostics::serve(&options.diagnostics, context.clone()).await?;
    let prepare = async {
        // First, because with a rival's CRDs the caches may never fill.
        provider_conflict::check(&client).await?;
        context.synced().await;
        probes.set_ready();
        if !options.leader_elect {
            return Ok(None);
        }
        Election::win(client, &scope, context.sites.fence().clone()).await.map(Some)
    };
    let election = tokio::select! {
        election = prepare => election?,
        () = shutdown.clone() => return Ok(()),
    };

    context.sites.metrics().leader.set(1);
    let of_cluster_api = async {
        tokio::select! {
            biased;
            () = context.cluster_api_synced() => {}
            () = shutdown.clone() => return,
        }
        tokio::join!(
            capve_cluster_controller::run(context.clone(), shutdown.clone()),
            capve_machine_controller::run(
                context.clone(),
                options.bootstrap_timeout,
                shutdown.clone()
            ),
        );
    };
    let controllers = futures::future::join4(
        capve_cluster_controller::run_identities(context.clone(), shutdown.clone()),
        capve_maintenance_controller::start(context.clone(), shutdown.clone()),
        of_cluster_api,
        capve_vm_controller::run(context.clone(), shutdown.clone()),
    );
    tokio::select! {
        // First, so that after a long pause of this process no reconcile gets another turn.
        biased;
        Some(lost) = OptionFuture::from(election.as_ref().map(Election::hold)) => return lost,
        _ = controllers => {}
        () = secret_finalizer::release_unused(&context) => {}
        () = orphans::watch(&context) => {}
        () = shutdown.clone().then(|()| tokio::time::sleep(SHUTDOWN_GRACE)) => {}
    }
    OptionFuture::from(election.map(Election::leave)).await;
    tracing::info!("stopped");
    Ok(())
}

fn shutdown_signal() -> anyhow::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
