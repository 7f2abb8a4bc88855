//! Who may read the coordinator's pages.

use base64::prelude::*;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use crate::Machine;
use crate::site::Site;

fn port(site: &Site) -> String {
    let log = site.coordinator.log();
    log.lines()
        .find(|line| line.contains("the pages are at"))
        .unwrap()
        .rsplit(':')
        .next()
        .unwrap()
        .into()
}

fn client(tls: TlsConfig) -> ureq::Agent {
    ureq::Agent::config_builder()
        .tls_config(tls)
        .proxy(None)
        .http_status_as_error(false)
        .build()
        .into()
}

#[test]
fn on_loopback_they_are_open_read_only_and_for_no_other_site() {
    let site = Site::on(Machine::new(), "--web 127.0.0.1:0");
    let (client, url) = (
        client(TlsConfig::default()),
        format!("http://127.0.0.1:{}", port(&site)),
    );
    let status = |path| {
        client
            .get(format!("{url}{path}"))
            .call()
            .unwrap()
            .status()
            .as_u16()
    };
    assert_eq!(
        [
            "/",
            "/runs",
            "/metrics",
            "/runs/7",
            "/cards/%00%ff",
            "/../fleet.db"
        ]
        .map(status),
        [200, 200, 200, 404, 404, 404]
    );
    assert_eq!(client.post(&url).send_empty().unwrap().status(), 405);
    assert_eq!(
        client
            .get(&url)
            .header("Host", "elsewhere.example")
            .call()
            .unwrap()
            .status(),
        403
    );
    site.machine.expect(
        "coordinator --data-dir other --listen unix:socket --web 0.0.0.0:0",
        1,
        "viewers' tokens",
    );
}

#[test]
fn off_loopback_they_take_a_viewers_token_or_a_users_certificate() {
    let site = Site::on(Machine::new(), "--web 0.0.0.0:0");
    let read = |name: &str| std::fs::read(site.machine.0.path().join(name)).unwrap();
    let authority =
        Certificate::from_pem(&read(".local/state/fleetctl/coordinator/ca.pem")).unwrap();
    let status = |certificate: Option<ClientCert>, authorization: &str| {
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(fleet_rpc::tls::provider().into());
        let tls = tls
            .root_certs(RootCerts::new_with_certs(std::slice::from_ref(&authority)))
            .client_cert(certificate);
        let request = client(tls.build()).get(format!("https://localhost:{}/metrics", port(&site)));
        request
            .header("Authorization", authorization)
            .call()
            .unwrap()
            .status()
            .as_u16()
    };
    let token = |options| site.token(options)["token"].as_str().unwrap().to_owned();
    let viewer = token("--role viewer --name ann");
    let admin = token("--role admin --name bo");
    let agent = token("");
    let bearer = |token: &str| status(None, &format!("Bearer {token}"));
    assert_eq!(
        [&*viewer, "", &viewer[..viewer.len() - 1], &admin, &agent].map(bearer),
        [200, 401, 401, 401, 401]
    );
    assert_eq!(
        status(
            None,
            &format!("Basic {}", BASE64_STANDARD.encode(format!("ann:{viewer}")))
        ),
        200
    );

    let holder = |file| {
        let pem = read(file);
        let chain = parse_pem(&pem).flatten().filter_map(|item| {
            if let PemItem::Certificate(it) = item {
                Some(it)
            } else {
                None
            }
        });
        status(
            Some(ClientCert::new_with_certs(
                &chain.collect::<Vec<_>>(),
                PrivateKey::from_pem(&pem).unwrap(),
            )),
            "",
        )
    };
    site.user("ann", "--role viewer");
    site.agent("n1", "state", &site.token("")).says("joined");
    assert_eq!([holder("ann"), holder("state/credentials.pem")], [200, 401]);
    site.json("revoke --user ann");
    assert_eq!([holder("ann"), bearer(&viewer)], [401, 401]);
}
