//! Reaching a cluster as kubectl does.

use std::{env, fmt::Debug, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use kube::{
    Api, Client, Config,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::de::DeserializeOwned;
use tranche_runtime::Lenient;

/// kubectl's flags for that.
#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The namespace [default: the context's]
    #[arg(long, short)]
    pub namespace: Option<String>,
    /// The kubeconfig file [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long)]
    context: Option<String>,
    /// The kubeconfig's cluster
    #[arg(long)]
    cluster: Option<String>,
    /// The kubeconfig's user
    #[arg(long)]
    user: Option<String>,
    /// The API server's address
    #[arg(long, short, value_name = "URL")]
    server: Option<String>,
    /// A bearer token
    #[arg(long)]
    token: Option<String>,
    /// A user to act as
    #[arg(long = "as", value_name = "USER")]
    as_user: Option<String>,
    /// A group to act as; may be repeated
    #[arg(long, value_name = "GROUP", requires = "as_user")]
    as_group: Vec<String>,
    /// A UID to act as
    #[arg(long, value_name = "UID", requires = "as_user")]
    as_uid: Option<String>,
    /// The certificate authority's certificate
    #[arg(long, value_name = "FILE")]
    certificate_authority: Option<PathBuf>,
    /// A client certificate
    #[arg(long, value_name = "FILE", requires = "client_key")]
    client_certificate: Option<String>,
    /// Its key
    #[arg(long, value_name = "FILE", requires = "client_certificate")]
    client_key: Option<String>,
    /// The name that the server's certificate must have
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Do not check the server's certificate
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    insecure_skip_tls_verify: Option<bool>,
    /// How long to wait for each answer, such as 5s; 0 is for ever [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    request_timeout: Option<Duration>,
}

/// A bare number is seconds, as for kubectl.
pub fn parse_time(text: &str) -> Result<Duration, humantime::DurationError> {
    text.trim()
        .parse()
        .map(Duration::from_secs)
        .or_else(|_| humantime::parse_duration(text))
}

/// A cluster, as one user sees it.
pub struct Cluster {
    pub client: Client,
    pub namespace: String,
    pub address: String,
    patience: Duration,
}

impl Connection {
    /// None if no flag is given and this machine knows of no cluster.
    pub async fn open(&self) -> Result<Option<Cluster>> {
        let Some(mut config) = self.base().await? else {
            return Ok(None);
        };
        if let Some(server) = &self.server {
            let url = if server.contains("://") {
                server.clone()
            } else {
                format!("https://{server}")
            };
            config.cluster_url = url
                .parse()
                .with_context(|| format!("{server:?} is not an address"))?;
        }
        if let Some(file) = &self.certificate_authority {
            (config.root_cert, config.root_cert_file) = (None, Some(file.clone()));
        }
        config.accept_invalid_certs = self
            .insecure_skip_tls_verify
            .unwrap_or(config.accept_invalid_certs);
        config.tls_server_name = self.tls_server_name.clone().or(config.tls_server_name);
        let user = &mut config.auth_info;
        if self.token.is_some() || self.client_key.is_some() {
            *user = Default::default();
            user.token = self.token.clone().map(Into::into);
            (user.client_certificate, user.client_key) =
                (self.client_certificate.clone(), self.client_key.clone());
        }
        if self.as_user.is_some() {
            (user.impersonate, user.impersonate_uid) = (self.as_user.clone(), self.as_uid.clone());
            user.impersonate_groups = Some(self.as_group.clone());
        }
        let namespace = self
            .namespace
            .as_deref()
            .map(str::trim)
            .filter(|name| !name.is_empty());
        let namespace = checked_name(namespace.unwrap_or(&config.default_namespace))?;
        let address = config
            .cluster_url
            .to_string()
            .trim_end_matches('/')
            .to_owned();
        let patience = self.request_timeout.unwrap_or(Duration::from_secs(30));
        let patience = if patience.is_zero() {
            Duration::MAX
        } else {
            patience
        };
        let client =
            Client::try_from(config).with_context(|| format!("cannot connect to {address}"))?;
        Ok(Some(Cluster {
            client,
            namespace,
            address,
            patience,
        }))
    }

    async fn base(&self) -> Result<Option<Config>> {
        let listed = env::var_os("KUBECONFIG").filter(|files| !files.is_empty());
        let usual = env::home_dir().map(|home| home.join(".kube/config"));
        let files: Vec<_> = match (&self.kubeconfig, listed) {
            (Some(file), _) => vec![file.clone()],
            (None, Some(listed)) => env::split_paths(&listed)
                .filter(|it| it.is_file())
                .collect(),
            (None, None) => usual.into_iter().filter(|it| it.is_file()).collect(),
        };
        let merge = |all: Kubeconfig, file: &PathBuf| {
            let read = Kubeconfig::read_from(file).and_then(|more| all.merge(more));
            read.map_err(|error| anyhow!("cannot use {}: {error}", file.display()))
        };
        let mut all = files.iter().try_fold(Kubeconfig::default(), merge)?;
        all.current_context.take_if(|name| name.is_empty());
        let Self {
            context,
            cluster,
            user,
            ..
        } = self;
        if all.current_context.is_some() || context.is_some() {
            let chosen = KubeConfigOptions {
                context: context.clone(),
                cluster: cluster.clone(),
                user: user.clone(),
            };
            let config = Config::from_custom_kubeconfig(all, &chosen).await;
            return config
                .map(Some)
                .map_err(|error| anyhow!("cannot use the kubeconfig: {error}"));
        }
        match Config::incluster() {
            Ok(config) => Ok(Some(config)),
            // Its address is given afterwards.
            Err(_) if self.server.is_some() => Ok(Some(Config::new(Default::default()))),
            Err(_) if *self == Self::default() => Ok(None),
            Err(_) => bail!(NO_CLUSTER),
        }
    }
}

pub const NO_CLUSTER: &str =
    "no cluster is set up; give --kubeconfig or --context, or set KUBECONFIG";

/// A name that is safe in a path or a selector.
pub fn checked_name(name: &str) -> Result<String> {
    let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    is_name
        .then(|| name.to_lowercase())
        .with_context(|| format!("{name:?} is not a Kubernetes name"))
}

/// The API server's own word that it will not, or cannot, do something.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Denied {
    pub code: u16,
    pub message: String,
}

/// The status code of such an answer.
pub fn code_of(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<Denied>().map(|denied| denied.code)
}

/// Turns "you may not see it" and "there is no such thing" into nothing.
pub fn if_visible<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(code_of(&error), Some(403 | 404)) => Ok(None),
        result => result.map(Some),
    }
}

impl Cluster {
    /// Waits for one answer, and puts a failure in few words.
    pub async fn ask<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let address = &self.address;
        match tokio::time::timeout(self.patience, request).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => Err(Denied {
                code: status.code,
                message: status.message.trim().into(),
            }
            .into()),
            Ok(Err(error)) => {
                bail!(
                    "cannot reach {address}: {}",
                    anyhow::Error::from(error).root_cause()
                )
            }
            Err(_) => {
                bail!(
                    "{address} did not answer in {}",
                    humantime::format_duration(self.patience)
                )
            }
        }
    }

    /// As much as can be read of each object, so that a bad one hides no other.
    pub async fn list<K>(&self, api: Api<K>, which: ListParams) -> Result<Vec<K>>
    where
        K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let listed = self.ask(Lenient::api(api).list(&which)).await?;
        Ok(listed
            .into_iter()
            .filter_map(Lenient::into_readable)
            .collect())
    }

    /// One kind of object in the chosen namespace.
    pub fn here<K>(&self) -> Api<K>
    where
        K: kube::Resource<DynamicType = (), Scope = kube::core::NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// The same in the whole cluster.
    pub fn all<K: kube::Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }
}

/// Runs a command that talks to a cluster.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(work);
    // A credential plugin or a name lookup may still be hanging.
    runtime.shutdown_background();
    result
}
