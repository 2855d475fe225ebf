//! Tokens, as their issuer and their holder meet them.

use std::os::unix::fs::PermissionsExt;

use crate::instance::Instance;

#[test]
fn a_token_is_written_to_a_private_file_and_works_until_it_is_revoked() {
    let ebbtide = Instance::running();
    let said = ebbtide.ok("token issue grafana --role viewer --out viewer.token");
    let secret = ebbtide.read("viewer.token");
    assert_eq!(
        ebbtide.path("viewer.token").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    let listed = ebbtide.ok("token list");
    assert!(listed.contains("grafana") && !(said + &listed).contains(secret.trim()));

    ebbtide.fails("token issue other --role staff --out viewer.token", 1, &["exists already"]);
    ebbtide.ok("--token-file viewer.token status");
    ebbtide.fails("--token-file viewer.token submit -- true", 1, &["submitter"]);

    ebbtide.ok("token revoke grafana");
    ebbtide.fails("--token-file viewer.token status", 1, &["token"]);
}
