//! kubectl's flags for choosing a cluster, and the kubeconfig files that they override.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use super::client::{Cluster, checked_name};

pub const NO_CLUSTER: &str =
    "no cluster is set up; pass --kubeconfig or --context, or set KUBECONFIG";

const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args, Default, PartialEq)]
// It may hold a token, which only a test should print.
#[cfg_attr(test, derive(Debug))]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The namespace [default: that of the current context]
    #[arg(long, short)]
    namespace: Option<String>,
    /// The kubeconfig file [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long)]
    context: Option<String>,
    /// The kubeconfig cluster to use
    #[arg(long)]
    cluster: Option<String>,
    /// The kubeconfig user to use
    #[arg(long)]
    user: Option<String>,
    /// The API server's address
    #[arg(long, short, value_name = "URL")]
    server: Option<String>,
    /// A bearer token for the API server
    #[arg(long)]
    token: Option<String>,
    /// A user to impersonate
    #[arg(long = "as", value_name = "USER")]
    as_user: Option<String>,
    /// A group to impersonate; may be repeated
    #[arg(long, value_name = "GROUP", requires = "as_user")]
    as_group: Vec<String>,
    /// A UID to impersonate
    #[arg(long, value_name = "UID", requires = "as_user")]
    as_uid: Option<String>,
    /// The certificate authority's certificate
    #[arg(long, value_name = "FILE")]
    certificate_authority: Option<PathBuf>,
    /// A client certificate
    #[arg(long, value_name = "FILE", requires = "client_key")]
    client_certificate: Option<String>,
    /// The client certificate's private key
    #[arg(long, value_name = "FILE", requires = "client_certificate")]
    client_key: Option<String>,
    /// The name that the server's certificate must have
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// Do not check the server's certificate
    #[arg(
        long,
        value_name = "BOOL",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "true"
    )]
    insecure_skip_tls_verify: Option<bool>,
    /// How long to wait for each request, such as 5s; 0 means no timeout [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    request_timeout: Option<Duration>,
}

/// Why a command looks at this machine instead of a cluster.
#[derive(Clone, Copy, PartialEq)]
pub enum LocalMode {
    /// The user passed `--local`.
    Requested,
    /// No cluster is set up.
    Fallback,
}

/// What `top` or `doctor` looks at.
pub enum Target {
    Cluster(Cluster),
    Local(LocalMode),
}

/// A bare number is seconds, as for kubectl.
pub fn parse_duration(text: &str) -> Result<Duration, humantime::DurationError> {
    match text.trim().parse() {
        Ok(seconds) => Ok(Duration::from_secs(seconds)),
        Err(_) => humantime::parse_duration(text),
    }
}

impl Connection {
    /// The cluster, or else this machine.
    pub async fn open_or_local(&self) -> Result<Target> {
        Ok(match self.open().await? {
            Some(cluster) => Target::Cluster(cluster),
            None => Target::Local(LocalMode::Fallback),
        })
    }

    /// None if no flag is given and this machine knows of no cluster.
    pub async fn open(&self) -> Result<Option<Cluster>> {
        let Some(mut config) = self.load_config().await? else {
            return Ok(None);
        };
        self.override_server(&mut config)?;
        self.override_user(&mut config);

        let namespace = match self.namespace.as_deref().map(str::trim) {
            None | Some("") => checked_name(&config.default_namespace)?,
            Some(namespace) => checked_name(namespace)?,
        };
        let request_timeout = match self.request_timeout {
            None => DEFAULT_REQUEST_TIMEOUT,
            Some(Duration::ZERO) => Duration::MAX,
            Some(timeout) => timeout,
        };
        let url = config.cluster_url.to_string();
        let address = url.trim_end_matches('/').to_owned();
        let client =
            Client::try_from(config).with_context(|| format!("cannot connect to {address}"))?;
        Ok(Some(Cluster {
            client,
            namespace,
            address,
            request_timeout,
        }))
    }

    fn override_server(&self, config: &mut Config) -> Result<()> {
        if let Some(server) = &self.server {
            let scheme = if server.contains("://") {
                ""
            } else {
                "https://"
            };
            config.cluster_url = format!("{scheme}{server}")
                .parse()
                .with_context(|| format!("{server:?} is not a server address"))?;
        }
        if let Some(file) = &self.certificate_authority {
            config.root_cert = None;
            config.root_cert_file = Some(file.clone());
        }
        if let Some(skip) = self.insecure_skip_tls_verify {
            config.accept_invalid_certs = skip;
        }
        if let Some(name) = &self.tls_server_name {
            config.tls_server_name = Some(name.clone());
        }
        Ok(())
    }

    fn override_user(&self, config: &mut Config) {
        let user = &mut config.auth_info;
        if self.token.is_some() || self.client_key.is_some() {
            *user = Default::default();
            user.token = self.token.clone().map(Into::into);
            user.client_certificate = self.client_certificate.clone();
            user.client_key = self.client_key.clone();
        }
        if self.as_user.is_some() {
            user.impersonate = self.as_user.clone();
            user.impersonate_uid = self.as_uid.clone();
            user.impersonate_groups = Some(self.as_group.clone());
        }
    }

    /// The configuration from the kubeconfig files, or else from the pod that this runs in.
    async fn load_config(&self) -> Result<Option<Config>> {
        let mut merged = Kubeconfig::default();
        for file in self.kubeconfig_files() {
            merged = Kubeconfig::read_from(&file)
                .and_then(|next| merged.merge(next))
                .map_err(|error| anyhow!("cannot use {}: {error}", file.display()))?;
        }
        merged.current_context.take_if(|name| name.is_empty());
        if merged.current_context.is_some() || self.context.is_some() {
            let options = KubeConfigOptions {
                context: self.context.clone(),
                cluster: self.cluster.clone(),
                user: self.user.clone(),
            };
            let config = Config::from_custom_kubeconfig(merged, &options)
                .await
                .map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))?;
            return Ok(Some(config));
        }
        match Config::incluster() {
            Ok(config) => Ok(Some(config)),
            // `override_server` fills in the address.
            Err(_) if self.server.is_some() => Ok(Some(Config::new(Default::default()))),
            Err(_) if *self == Self::default() => Ok(None),
            Err(_) => bail!(NO_CLUSTER),
        }
    }

    /// As for kubectl, only a file that is named by the flag must exist.
    fn kubeconfig_files(&self) -> Vec<PathBuf> {
        if let Some(file) = &self.kubeconfig {
            return vec![file.clone()];
        }
        let mut files: Vec<_> = match env::var_os("KUBECONFIG") {
            Some(list) if !list.is_empty() => env::split_paths(&list).collect(),
            _ => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
        };
        files.retain(|file| file.is_file());
        files
    }
}
