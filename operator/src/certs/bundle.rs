//! Makes certificates and decides when to renew them. Times are Unix seconds, given as arguments.
//!
//! A pod learns the authorities when it is made and never again, so that the operator needs no right
//! to change pods. The next authority is therefore announced two years before it signs anything.

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::Error;

const DAY: i64 = 86_400;
const AUTHORITY_LIFE: i64 = 3650 * DAY;
const ANNOUNCE_BEFORE: i64 = 730 * DAY + SERVER_LIFE;
const SERVER_LIFE: i64 = 90 * DAY;
const RENEW_BEFORE: i64 = 30 * DAY;
/// Allows for nodes whose clocks are behind.
const BACKDATE: i64 = DAY;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Pair {
    certificate: String,
    key: String,
    expires: i64,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle {
    /// Oldest first.
    authorities: Vec<Pair>,
    server: Pair,
    hosts: Vec<String>,
}

impl Bundle {
    /// Gives `old` back unchanged while nothing in it is due.
    pub fn renew(old: Option<Self>, hosts: &[String], now: i64) -> Result<Self, Error> {
        let (mut authorities, server) = match old {
            Some(old) => (old.authorities, Some(old.server).filter(|_| old.hosts == hosts)),
            None => (Vec::new(), None),
        };
        authorities.retain(|authority| authority.expires > now);
        if authorities.iter().all(|authority| authority.expires - now < ANNOUNCE_BEFORE) {
            let (key, expires) = (KeyPair::generate()?, now + AUTHORITY_LIFE);
            let certificate = authority_params(expires).self_signed(&key)?.pem();
            authorities.push(Pair { certificate, key: key.serialize_pem(), expires });
        }
        // The oldest is the one that most pods know. The newest always lasts long enough.
        let signer = authorities.iter().position(|authority| authority.expires - now >= SERVER_LIFE);
        let server = match server.filter(|server| server.expires - now > RENEW_BEFORE) {
            Some(server) => server,
            None => issue(&authorities[signer.unwrap_or_default()], hosts, now)?,
        };
        Ok(Self { authorities, server, hosts: hosts.to_vec() })
    }

    /// In PEM.
    pub fn authorities(&self) -> String {
        self.authorities.iter().map(|authority| &authority.certificate[..]).collect()
    }

    pub fn certified_key(&self) -> Result<CertifiedKey, Error> {
        let unreadable = |error: rustls::pki_types::pem::Error| rustls::Error::General(error.to_string());
        let certificate =
            CertificateDer::from_pem_slice(self.server.certificate.as_bytes()).map_err(unreadable)?;
        let key = PrivateKeyDer::from_pem_slice(self.server.key.as_bytes()).map_err(unreadable)?;
        Ok(CertifiedKey::from_der(vec![certificate], key, &crate::tls::provider())?)
    }
}

fn params(mut params: CertificateParams, name: String, expires: i64, life: i64) -> CertificateParams {
    let at = |second| OffsetDateTime::from_unix_timestamp(second).unwrap_or(OffsetDateTime::UNIX_EPOCH);
    (params.not_before, params.not_after) = (at(expires - life - BACKDATE), at(expires));
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

/// Follows from the expiry alone, so that signing needs no parser for the stored certificate.
fn authority_params(expires: i64) -> CertificateParams {
    let mut params =
        params(CertificateParams::default(), format!("Crossdock CA {expires}"), expires, AUTHORITY_LIFE);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn issue(authority: &Pair, hosts: &[String], now: i64) -> Result<Pair, rcgen::Error> {
    let issuer = Issuer::new(authority_params(authority.expires), KeyPair::from_pem(&authority.key)?);
    let (key, expires) = (KeyPair::generate()?, now + SERVER_LIFE);
    let mut params =
        params(CertificateParams::new(hosts)?, "Crossdock operator".into(), expires, SERVER_LIFE);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    Ok(Pair { certificate: params.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem(), expires })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;

    use super::*;

    const START: i64 = 1_800_000_000;

    fn is_trusted(bundle: &Bundle, authorities: &str, host: &str, now: i64) -> bool {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authorities.as_bytes()).flatten());
        let provider = crate::tls::provider().into();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().unwrap();
        let (served, now) =
            (bundle.certified_key().unwrap(), UnixTime::since_unix_epoch(Duration::from_secs(now as u64)));
        verifier.verify_server_cert(&served.cert[0], &[], &host.try_into().unwrap(), &[], now).is_ok()
    }

    #[test]
    fn a_pod_up_to_two_years_old_trusts_the_operator_through_every_renewal() {
        let hosts = ["a.svc".to_owned()];
        let (mut bundle, mut history) = (Bundle::renew(None, &hosts, START).unwrap(), Vec::new());
        for step in 0..=20 * 365 / 10 {
            let now = START + step as i64 * 10 * DAY;
            bundle = Bundle::renew(Some(bundle), &hosts, now).unwrap();
            history.push(bundle.authorities());
            for known in [&history[step], &history[step.saturating_sub(72)]] {
                assert!(is_trusted(&bundle, known, "a.svc", now), "day {}", step * 10);
            }
            assert!(bundle.authorities.len() <= 2);
        }
        assert!(!bundle.authorities().contains(&history[0]));
    }

    #[test]
    fn only_what_is_due_or_wrong_is_made_again() {
        let (a, b) = (["a.svc".to_owned()], ["b.svc".to_owned()]);
        let first = Bundle::renew(None, &a, START).unwrap();
        assert!(Bundle::renew(Some(first.clone()), &a, START + 59 * DAY).unwrap() == first);
        assert!(!is_trusted(&first, &first.authorities(), "b.svc", START));
        let renamed = Bundle::renew(Some(first.clone()), &b, START).unwrap();
        assert!(is_trusted(&renamed, &first.authorities(), "b.svc", START));
        let late = START + 2 * AUTHORITY_LIFE;
        let revived = Bundle::renew(Some(first), &a, late).unwrap();
        assert!(is_trusted(&revived, &revived.authorities(), "a.svc", late));
    }
}
