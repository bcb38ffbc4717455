//! Issues and renews the webhook's certificates, with no leader: any replica can repeat any step.
//!
//! The API server is told to trust every certificate in the operator's Secret. A new one is added
//! when the last has used half of its lifetime, and is served only once every API server has had
//! time to learn of it. If the Secret is deleted, it is restored as it last was, so that no call
//! fails in the meantime.
//!
//! With `--tls-secret`, the rotator only serves what another program has put in that Secret.

use std::{convert::Infallible, fmt::Debug, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{Context, Result};
use axum_server::tls_rustls::RustlsConfig;
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::Secret,
    },
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use time::OffsetDateTime;

use super::{
    certificate::{self, Certificate},
    json::items,
};
use crate::metrics::Metrics;

const MIN_LIFETIME: Duration = Duration::from_secs(20);
const MAX_LIFETIME: Duration = Duration::from_hours(24 * 3650);
const STARTUP_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SYNC_INTERVAL: Duration = Duration::from_secs(10);

/// Parses `--certificate-lifetime`.
pub fn parse_lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if !(MIN_LIFETIME..=MAX_LIFETIME).contains(&lifetime) {
        return Err("write a duration from 20s to 3650days".into());
    }
    Ok(lifetime)
}

pub struct CertRotator {
    client: Client,
    /// The name of the webhook's Service, Secret and configurations.
    name: String,
    lifetime: Duration,
    external_secret: Option<String>,
    metrics: Metrics,
    serving: Option<Certificate>,
    /// What the Secret last held, in case it is deleted.
    last_stored: Vec<Certificate>,
}

impl CertRotator {
    pub fn new(
        client: Client,
        name: String,
        lifetime: Duration,
        external_secret: Option<String>,
        metrics: Metrics,
    ) -> Self {
        Self {
            client,
            name,
            lifetime,
            external_secret,
            metrics,
            serving: None,
            last_stored: Vec::new(),
        }
    }

    /// Waits until there is a certificate that the API server trusts.
    pub async fn wait_for_certificate(&mut self) -> RustlsConfig {
        loop {
            match self.sync().await {
                Ok(Some(tls)) => return tls,
                Ok(None) => {}
                Err(error) => log_failure(&error),
            }
            tokio::time::sleep(STARTUP_RETRY_INTERVAL).await;
        }
    }

    /// Keeps `tls` current, and restores the `caBundle` if a webhook configuration loses it.
    pub async fn run(mut self, tls: RustlsConfig) -> Infallible {
        loop {
            tokio::time::sleep(self.sync_interval()).await;
            match self.sync().await {
                Ok(Some(newer)) => tls.reload_from_config(newer.get_inner()),
                Ok(None) => {}
                Err(error) => log_failure(&error),
            }
        }
    }

    fn sync_interval(&self) -> Duration {
        let mut lifetime = self.lifetime;
        // The certificate being served may have been issued under a shorter setting.
        if let Some(serving) = &self.serving
            && self.external_secret.is_none()
        {
            lifetime = lifetime.min(Duration::from_secs(serving.lifetime().unsigned_abs()));
        }
        (lifetime.max(MIN_LIFETIME) / 20).min(MAX_SYNC_INTERVAL)
    }

    /// Brings everything up to date. Returns a TLS configuration if the certificate has changed.
    async fn sync(&mut self) -> Result<Option<RustlsConfig>> {
        // The Secret also owns the placeholder pods, so it must exist even if it holds nothing.
        let own_secret = self.get_or_restore_secret().await?;
        let current = match &self.external_secret {
            Some(name) => self.read_external(name).await?,
            None => self.rotate(own_secret).await?,
        };
        if self.serving.as_ref() == Some(&current) {
            return Ok(None);
        }
        let tls =
            RustlsConfig::from_pem(current.pem.clone().into(), current.key_pem.clone().into())
                .await?;
        tracing::info!(expires = current.expires, "serving a new certificate");
        self.metrics
            .certificate_expires
            .store(current.expires, Relaxed);
        self.serving = Some(current);
        Ok(Some(tls))
    }

    async fn read_external(&self, name: &str) -> Result<Certificate> {
        let data = self.secrets().get(name).await?.data.unwrap_or_default();
        let text = |key: &str| {
            let text = data
                .get(key)
                .and_then(|bytes| String::from_utf8(bytes.0.clone()).ok());
            text.with_context(|| format!("the Secret {name} has no {key}"))
        };
        // Its issuer renews it, so its times are not tracked here.
        Ok(Certificate {
            issued: 0,
            expires: 0,
            pem: text("tls.crt")?,
            key_pem: text("tls.key")?,
        })
    }

    /// Issues a certificate if one is due, has the API server trust all that are valid, and returns
    /// the one to serve.
    async fn rotate(&mut self, mut secret: Secret) -> Result<Certificate> {
        let now = OffsetDateTime::now_utc().unix_timestamp();
        let lifetime = i64::try_from(self.lifetime.as_secs())?;
        let mut valid = certificate::load(&secret);
        valid.retain(|certificate| certificate.expires > now);
        if valid
            .last()
            .is_none_or(|newest| newest.needs_successor(now, lifetime))
        {
            let host = format!("{}.{}.svc", self.name, self.client.default_namespace());
            valid.push(Certificate::issue(&host, now, lifetime)?);
            certificate::store(&mut secret, &valid)?;
            // If another replica got there first this conflicts, and the next sync uses its work.
            self.secrets()
                .replace(&self.name, &PostParams::default(), &secret)
                .await
                .context("writing the Secret")?;
        }
        self.last_stored.clone_from(&valid);

        let pems = valid.iter().flat_map(|certificate| certificate.pem.bytes());
        let bundle = ByteString(pems.collect());
        self.set_ca_bundle::<MutatingWebhookConfiguration>(&bundle)
            .await?;
        self.set_ca_bundle::<ValidatingWebhookConfiguration>(&bundle)
            .await?;
        certificate::to_serve(&valid, now, lifetime)
            .cloned()
            .context("the Secret holds no certificate")
    }

    async fn get_or_restore_secret(&self) -> Result<Secret> {
        let existing = self.secrets().get_opt(&self.name).await;
        if let Some(secret) = existing.context("reading the Secret")? {
            return Ok(secret);
        }
        // Helm recognises its objects by their labels and annotations, so they are copied from
        // another object of the release. After an uninstall that one is gone, and this fails.
        let configurations = Api::<MutatingWebhookConfiguration>::all(self.client.clone());
        let mut sibling = configurations.get(&self.name).await?;
        sibling
            .annotations_mut()
            .retain(|key, _| key.starts_with("meta.helm.sh/"));
        let mut secret = Secret::default();
        secret.metadata.name = Some(self.name.clone());
        secret.labels_mut().clone_from(sibling.labels());
        secret.annotations_mut().clone_from(sibling.annotations());
        if !self.last_stored.is_empty() {
            certificate::store(&mut secret, &self.last_stored)?;
        }
        tracing::warn!("restoring the webhook's Secret, which has been deleted");
        let params = PatchParams::apply("tranche-operator");
        self.secrets()
            .patch(&self.name, &params, &Patch::Apply(secret))
            .await
            .context("restoring the Secret")
    }

    /// Writes the bundle into each webhook of one configuration that does not have it yet.
    async fn set_ca_bundle<K>(&self, bundle: &ByteString) -> Result<()>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
    {
        let api = Api::<K>::all(self.client.clone());
        let current = json!(api.get(&self.name).await?);
        let updates: Vec<_> = items(&current["webhooks"])
            .iter()
            .filter(|webhook| webhook["clientConfig"]["caBundle"] != json!(bundle))
            .map(|webhook| json!({"name": webhook["name"], "clientConfig": {"caBundle": bundle}}))
            .collect();
        if !updates.is_empty() {
            let version = &current["metadata"]["resourceVersion"];
            let patch = json!({"metadata": {"resourceVersion": version}, "webhooks": updates});
            api.patch(
                &self.name,
                &PatchParams::default(),
                &Patch::Strategic(patch),
            )
            .await?;
        }
        Ok(())
    }

    fn secrets(&self) -> Api<Secret> {
        Api::default_namespaced(self.client.clone())
    }
}

fn log_failure(error: &anyhow::Error) {
    // A conflict only means that another replica has just done the same work.
    if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 409) {
        return;
    }
    tracing::warn!(
        error = format!("{error:#}"),
        "cannot update the webhook's certificate; will retry"
    );
}
