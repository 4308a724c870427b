//! The client against the simulator: TLS and errors over real HTTPS, logins on a paused clock.

use std::{sync::Arc, time::Duration};

use capve_e2e::proxmox::Proxmox;
use capve_proxmox::{Client, Credentials, Error, Https, Params, Trust, VmId};
use capve_simulator::Server;
use rcgen::CertifiedKey;
use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use tokio_rustls::TlsAcceptor;

use crate::support::{assert_contains, driver_harness, proxmox, three_nodes};

async fn serve() -> (Proxmox, Server) {
    let proxmox = proxmox(three_nodes());
    let server = Server::start(proxmox.simulator.clone(), 0).await.unwrap();
    (proxmox, server)
}

fn connect(proxmox: &Proxmox, url: &str, trust: Trust) -> Client {
    Client::new(
        Arc::new(Https::new(url.parse().unwrap(), &trust).unwrap()),
        driver_harness::token(proxmox),
    )
}

fn by_ca(proxmox: &Proxmox) -> Trust {
    Trust { ca_pem: Some(proxmox.simulator.ca_pem()), ..Trust::default() }
}

fn by_fingerprint(proxmox: &Proxmox) -> Trust {
    Trust {
        fingerprints: vec![proxmox.simulator.fingerprint().to_lowercase().parse().unwrap()],
        ..Trust::default()
    }
}

#[tokio::test]
async fn a_ca_a_fingerprint_or_an_opt_out_lets_a_call_through() {
    let (proxmox, server) = serve().await;
    for trust in [
        by_ca(&proxmox),
        by_fingerprint(&proxmox),
        Trust { skip_verification: true, ..Trust::default() },
    ] {
        assert_eq!(
            connect(&proxmox, &server.url(), trust).version().await.unwrap().release,
            (9, 2)
        );
    }
}

#[tokio::test]
async fn an_untrusted_server_never_sees_the_token_and_its_fingerprint_is_shown() {
    let ((proxmox, server), other) = (serve().await, proxmox(three_nodes()));
    for trust in [by_ca(&other), by_fingerprint(&other), Trust::default()] {
        let error = connect(&proxmox, &server.url(), trust).version().await.unwrap_err();
        assert!(matches!(error, Error::Untrusted(_)), "{error}");
        assert_contains(error, &proxmox.simulator.fingerprint());
    }
    assert!(proxmox.simulator.requests().is_empty());
}

/// Serves `body` to every request, with a self-signed certificate for `name`.
async fn canned(name: &str, body: Vec<u8>) -> (String, Trust) {
    let CertifiedKey { cert, signing_key } =
        rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(signing_key.serialize_der().into());
    let config =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![cert.der().clone()], key);
    let tls = TlsAcceptor::from(Arc::new(config.unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let mut stream = tls.accept(listener.accept().await?.0).await?;
        let _request = stream.read(&mut [0; 4096]).await?;
        stream.write_all(&[b"HTTP/1.1 200 OK\r\n\r\n", &body[..]].concat()).await?;
        stream.shutdown().await
    });
    (url, Trust { ca_pem: Some(cert.pem()), ..Trust::default() })
}

#[tokio::test]
async fn a_ca_vouches_only_for_the_names_in_the_certificate() {
    let (url, trust) = canned("pve1.example", Vec::new()).await;
    let error = connect(&proxmox(three_nodes()), &url, trust).version().await.unwrap_err();
    assert_contains(error, r#"not valid for name "127.0.0.1""#);
}

#[tokio::test]
async fn errors_arrive_typed_with_proxmoxs_own_words() {
    let (proxmox, server) = serve().await;
    let (client, vmid) =
        (connect(&proxmox, &server.url(), by_ca(&proxmox)), VmId::try_from(100).unwrap());
    let node = |name: &str| name.parse().unwrap();
    let missing = "Configuration file 'nodes/pve1/qemu-server/100.conf' does not exist".to_owned();
    assert_eq!(
        client.vm_config(&node("pve1"), vmid).await,
        Err(Error::Failed { status: 500, message: missing })
    );
    let invalid =
        client.create_vm(&node("pve1"), vmid, Params::new().with("cores", 0u32)).await.unwrap_err();
    assert_eq!(
        invalid.to_string(),
        "Proxmox rejected parameter cores: value must have a minimum value of 1"
    );

    // This one has no body: its message is in the status line alone.
    proxmox.simulator.set_online("pve2", false);
    assert_eq!(
        client.vm_config(&node("pve2"), vmid).await,
        Err(Error::NodeUnreachable("No route to host".into()))
    );
}

#[tokio::test]
async fn a_reply_beyond_the_cap_is_refused() {
    let (url, trust) = canned("127.0.0.1", vec![b' '; 33 << 20]).await;
    let error = connect(&proxmox(three_nodes()), &url, trust).version().await.unwrap_err();
    assert_eq!(error, Error::BadReply("it is over 32 MiB".into()));
}

#[tokio::test(start_paused = true)]
async fn a_ticket_is_shared_renewed_in_time_and_replaced_when_refused() {
    let proxmox = proxmox(three_nodes());
    let client = driver_harness::client(&proxmox, driver_harness::root(&proxmox));
    let count = |test: fn(&capve_simulator::LoggedRequest) -> bool| {
        proxmox.simulator.requests().into_iter().filter(test).count()
    };
    let logins = || count(|request| request.path == "/access/ticket");

    futures::future::try_join_all((0..5).map(|_| client.version())).await.unwrap();
    assert_eq!(logins(), 1);
    tokio::time::sleep(Duration::from_secs(7300)).await;
    client.version().await.unwrap();
    assert_eq!((logins(), count(|request| request.status == 401)), (2, 0));

    proxmox.simulator.expire_tickets();
    client.version().await.unwrap();
    assert_eq!(logins(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_write_is_not_resent_after_a_refused_ticket() {
    let proxmox = proxmox(three_nodes());
    let client = driver_harness::client(&proxmox, driver_harness::root(&proxmox));
    client.version().await.unwrap();
    proxmox.simulator.expire_tickets();
    let (node, vmid) = ("pve1".parse().unwrap(), VmId::try_from(100).unwrap());
    assert!(matches!(
        client.create_vm(&node, vmid, Params::new()).await,
        Err(Error::Unauthorized(_))
    ));
    assert_eq!(proxmox.simulator.vms(), []);
    client.create_vm(&node, vmid, Params::new()).await.unwrap();

    let wrong =
        driver_harness::client(&proxmox, Credentials::password("root@pam", "wrong").unwrap());
    assert_eq!(wrong.version().await, Err(Error::Unauthorized("authentication failure".into())));
}
