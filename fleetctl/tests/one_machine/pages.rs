//! The coordinator's pages: who may read them, and the statuses and headers that they come with.

use std::io::{Read, Write};
use std::net::TcpStream;

use base64::prelude::*;
use ureq::http::Response;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use crate::Machine;
use crate::site::Site;

/// The port of the pages, which the coordinator chose and logged.
fn port(site: &Site) -> String {
    let announcement = "the pages are at";
    let log = site.coordinator.says(announcement).log();
    let line = log.lines().find(|line| line.contains(announcement));
    line.unwrap().rsplit(':').next().unwrap().into()
}

fn client(tls: TlsConfig) -> ureq::Agent {
    ureq::Agent::config_builder()
        .tls_config(tls)
        .proxy(None)
        .http_status_as_error(false)
        .build()
        .into()
}

/// A coordinator with its pages on loopback, and their URL.
fn on_loopback() -> (Site, String) {
    let site = Site::on(Machine::new(), "--web 127.0.0.1:0");
    let url = format!("http://127.0.0.1:{}", port(&site));
    (site, url)
}

#[test]
fn on_loopback_they_are_open_read_only_and_for_no_other_site() {
    let (site, url) = on_loopback();
    let client = client(TlsConfig::default());
    for (path, status) in [
        ("/", 200),
        ("/runs", 200),
        ("/runs/", 200),
        ("/metrics", 200),
        ("/runs/7", 404),
        ("/runs/0", 404),
        ("/runs/x", 404),
        ("/cards/%00%ff", 404),
        ("/../fleet.db", 404),
        ("/nodes", 200),
        ("/nodes/%00", 404),
        ("/slots/n1", 404),
    ] {
        let answer = client.get(format!("{url}{path}")).call().unwrap();
        assert_eq!(answer.status(), status, "{path}");
    }
    assert_eq!(client.head(&url).call().unwrap().status(), 200);

    let written = client.post(&url).send_empty().unwrap();
    assert_eq!(written.status(), 405);
    assert_eq!(written.headers()["allow"], "GET, HEAD");

    let for_another_site = client.get(&url).header("Host", "elsewhere.example");
    assert_eq!(for_another_site.call().unwrap().status(), 403);

    let without_tls = "coordinator --data-dir other --listen unix:socket --web 0.0.0.0:0";
    site.machine.expect(without_tls, 1, "viewers' tokens");
}

#[test]
fn every_answer_has_its_type_and_the_protective_headers_and_a_page_is_compressed_on_request() {
    let (_site, url) = on_loopback();
    let client = client(TlsConfig::default());
    for (path, content_type) in [
        ("/", "text/html; charset=utf-8"),
        ("/nowhere", "text/html; charset=utf-8"),
        ("/metrics", "text/plain; version=0.0.4; charset=utf-8"),
    ] {
        let answer = client.get(format!("{url}{path}")).call().unwrap();
        let headers = answer.headers();
        assert_eq!(headers["content-type"], content_type);
        assert_eq!(headers["cache-control"], "no-store");
        assert_eq!(headers["x-content-type-options"], "nosniff");
        let policy = headers["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none'"), "{policy}");
        assert!(policy.ends_with("frame-ancestors 'none'"), "{policy}");
    }

    let request = client.get(format!("{url}/metrics"));
    let answer = request.header("Accept-Encoding", "gzip").call().unwrap();
    assert_eq!(answer.headers()["content-encoding"], "gzip");
    assert!(answer.headers().contains_key("content-length"));
    let mut text = String::new();
    let mut decoder = flate2::read::GzDecoder::new(answer.into_body().into_reader());
    decoder.read_to_string(&mut text).unwrap();
    assert!(text.contains("\nfleetctl_runs_active 0\n"), "{text}");
}

#[test]
fn under_api_every_answer_is_json_and_so_is_every_refusal() {
    let (_site, url) = on_loopback();
    let client = client(TlsConfig::default());
    for (path, status) in [
        ("/api", 200),
        ("/api/fleet", 200),
        ("/api/nodes", 200),
        ("/api/runs", 200),
        ("/api/nodes?nodes=n%5B1-", 400),
        ("/api/runs/7", 404),
        ("/api/nodes/n1", 404),
        ("/api/slots/n1/gpu0", 404),
        ("/api/cards/%00%ff%22", 404),
        ("/api/metrics", 404),
    ] {
        let answer = client.get(format!("{url}{path}")).call().unwrap();
        assert_eq!(answer.status(), status, "{path}");
        assert_eq!(answer.headers()["content-type"], "application/json");
        let body: serde_json::Value =
            serde_json::from_reader(answer.into_body().into_reader()).unwrap();
        assert_eq!(body["error"].is_string(), status != 200, "{path}");
    }
}

#[test]
fn idle_connections_give_way_to_a_scrape() {
    let (site, url) = on_loopback();
    let address = format!("127.0.0.1:{}", port(&site));
    let connect = |_| TcpStream::connect(&address).unwrap();
    let idle: Vec<_> = (0..300).map(connect).collect();
    let scrape = client(TlsConfig::default()).get(format!("{url}/metrics"));
    assert_eq!(scrape.call().unwrap().status(), 200);

    // Had the scrape waited for idle connections to time out, this one would be closed by now.
    let mut early = &idle[60];
    early
        .write_all(b"GET /runs HTTP/1.1\r\nHost: localhost\r\n\r\n")
        .unwrap();
    let mut answer = String::new();
    early.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
}

fn read(site: &Site, name: &str) -> Vec<u8> {
    std::fs::read(site.machine.path(name)).unwrap()
}

/// Asks for `/metrics` over TLS, trusting only the fleet's CA.
fn get_metrics(
    site: &Site,
    certificate: Option<ClientCert>,
    authorization: &str,
) -> Response<ureq::Body> {
    let authority = read(site, ".local/state/fleetctl/coordinator/ca.pem");
    let authority = Certificate::from_pem(&authority).unwrap();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(fleet_rpc::tls::provider().into())
        .root_certs(RootCerts::new_with_certs(&[authority]))
        .client_cert(certificate)
        .build();
    let request = client(tls).get(format!("https://localhost:{}/metrics", port(site)));
    request
        .header("Authorization", authorization)
        .call()
        .unwrap()
}

/// The key and the certificates in a file of credentials.
fn client_certificate(site: &Site, file: &str) -> ClientCert {
    let pem = read(site, file);
    let mut chain = Vec::new();
    for item in parse_pem(&pem).flatten() {
        if let PemItem::Certificate(certificate) = item {
            chain.push(certificate);
        }
    }
    ClientCert::new_with_certs(&chain, PrivateKey::from_pem(&pem).unwrap())
}

#[test]
fn off_loopback_they_take_a_viewers_token_or_a_users_certificate() {
    let site = Site::on(Machine::new(), "--web 0.0.0.0:0");
    let new_token = |options| site.token(options)["token"].as_str().unwrap().to_owned();
    let with_token = |token: &str| get_metrics(&site, None, &format!("Bearer {token}")).status();
    let with_certificate =
        |file| get_metrics(&site, Some(client_certificate(&site, file)), "").status();

    let stranger = get_metrics(&site, None, "");
    assert_eq!(stranger.status(), 401);
    assert_eq!(
        stranger.headers()["www-authenticate"],
        "Basic realm=\"fleetctl\""
    );

    let viewer = new_token("--role viewer --name ann");
    let admin = new_token("--role admin --name bo");
    let agent = new_token("");
    assert_eq!(with_token(&viewer), 200);
    for refused in ["", &viewer[..viewer.len() - 1], &admin, &agent] {
        assert_eq!(with_token(refused), 401);
    }
    let as_password = format!("Basic {}", BASE64_STANDARD.encode(format!("ann:{viewer}")));
    assert_eq!(get_metrics(&site, None, &as_password).status(), 200);

    site.user("ann", "--role viewer");
    site.agent("n1", "state", &site.token("")).says("joined");
    assert_eq!(with_certificate("ann"), 200);
    assert_eq!(with_certificate("state/credentials.pem"), 401);

    site.json("revoke --user ann");
    assert_eq!(with_certificate("ann"), 401);
    assert_eq!(with_token(&viewer), 401);
}
