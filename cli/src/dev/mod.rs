//! `toolway dev`: runs a gateway and its Postgres with one command, and keeps their data and secrets in one folder.

mod folder;
mod postgres;
mod programs;

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use clap::Args;
use toolway_egress::Allowlist;
use toolway_gateway::{
    Code, EditOptions, Gateway,
    access::{AuthHeaders, NewKey},
    settings::Server,
};
use tracing::level_filters::LevelFilter;

pub(crate) use self::folder::Running;
use self::{folder::DataFolder, postgres::Postgres};
use crate::{
    home, logs,
    serve::{Ports, StopSignals, serve},
    settings::{Settings, given},
    traces,
};

const TENANT: &str = "default";

#[derive(Args)]
pub(crate) struct Dev {
    /// The folder for its database and secrets [default: dev, in the home folder below]
    #[arg(long, env = "TOOLWAY_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Toolway's own folder [default: ~/.toolway]
    #[arg(long, env = "TOOLWAY_HOME", value_name = "DIR")]
    home: Option<PathBuf>,
    /// The folder of Postgres's `initdb` and `postgres` [default: found]
    #[arg(long, env = "TOOLWAY_POSTGRES_BIN", value_name = "DIR")]
    postgres_bin: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

impl Dev {
    pub(crate) async fn run(mut self) -> Result<()> {
        let _logging = logs::start(self.settings.log.unwrap_or(LevelFilter::WARN));
        let mut stop = StopSignals::new()?;

        let path = self.data_dir.clone().or_else(|| Some(self.home.clone().or_else(home::path)?.join(home::DEV)));
        let mut folder = DataFolder::open(&path.context("there is no home folder; give --data-dir")?)?;
        let ports = Ports::bind(&self.settings, ([127, 0, 0, 1], 8080).into(), None)?;
        let trace_exporter = traces::start()?;
        let exports_traces = trace_exporter.is_some();

        let mut postgres = None;
        let started = tokio::select! {
            started = self.start(&ports, exports_traces, &mut folder, &mut postgres) => Some(started),
            () = stop.next() => None,
        };
        let served = async {
            let Some((gateway, key)) = started.transpose()? else { return Ok(()) };
            let admin_token = self.settings.admin_token.as_deref().unwrap_or_default();
            folder.publish_url(ports.public.address)?;
            print_welcome(ports.public.address, &folder, admin_token, &key);
            serve(gateway, ports, &mut stop, &self.settings).await;
            Ok(())
        };
        let served = served.await;

        if let Some(postgres) = postgres {
            postgres.stop().await;
        }
        served
    }

    /// Starts the gateway, and returns it with the tenant's API key. If Postgres is started too, it is put in
    /// `postgres`, and the caller has to stop it even after an error.
    async fn start(
        &mut self,
        ports: &Ports,
        exports_traces: bool,
        folder: &mut DataFolder,
        postgres: &mut Option<Postgres>,
    ) -> Result<(Arc<Gateway>, String)> {
        let settings = &mut self.settings;
        if given(settings.database.database_url.as_ref()).is_none() {
            let programs = programs::find(self.postgres_bin.as_deref(), folder).await?;
            let postgres = postgres.insert(Postgres::start(&programs, folder).await?);
            settings.database.database_url = Some(postgres.ready().await?);
        }

        let admin_token = given(settings.admin_token.as_ref()).unwrap_or_else(|| folder.secrets.admin_token.clone());
        settings.admin_token = Some(admin_token.clone());
        settings.keys.master_key =
            given(settings.keys.master_key.as_ref()).or_else(|| Some(folder.secrets.master_key.clone()));
        settings.allow_commands.get_or_insert(true);

        let mut config = settings.config()?;
        config.egress.allow = config.egress.allow.union(&Allowlist::loopback());
        ports.complete(&mut config);
        config.traces = exports_traces;
        config.default_tenant = Some(TENANT.parse()?);

        toolway_gateway::migrate(config.database_url.expose()).await?;
        let gateway = Gateway::start(config).await?;
        let key =
            set_up_tenant(&gateway, admin_token.trim(), folder).await.context("cannot set up the tenant `default`")?;
        Ok((gateway, key))
    }
}

/// Creates the tenant, its demo server and its API key where they are missing, so that the examples in the welcome text
/// work. Returns the key.
async fn set_up_tenant(gateway: &Arc<Gateway>, admin_token: &str, folder: &mut DataFolder) -> Result<String> {
    let authenticate = async |token: &str| {
        let mut credentials = AuthHeaders::default();
        credentials.token = token;
        gateway.access.authenticate(credentials).await
    };

    let operator = gateway.access.authenticate_operator(admin_token).await?;
    gateway.tenants.put(&operator, TENANT, None, &EditOptions::default()).await?;

    let caller = authenticate(admin_token).await?;
    if gateway.servers.get(&caller, "demo").await.is_err() {
        let mut demo = Server::default();
        demo.builtin = Some("demo".into());
        gateway.servers.put(&caller, "demo", Some(demo), &EditOptions::default()).await?;
    }

    if authenticate(&folder.secrets.key).await.is_err_and(|error| error.code == Code::Unauthenticated) {
        let mut key = NewKey::default();
        key.name = Some("dev".into());
        let secret = gateway.access.create_key(&caller, key).await?.secret;
        folder.secrets.key = secret.context("the new key has no secret")?.expose().to_owned();
        folder.save()?;
    }
    Ok(folder.secrets.key.clone())
}

fn print_welcome(address: SocketAddr, folder: &DataFolder, admin_token: &str, key: &str) {
    let url = format!("http://{address}");
    let auth = format!("-H 'Authorization: Bearer {key}'");
    println!(
        "Toolway is running at {url}, with its API reference at {url}/docs

  Console         {url}/console#token={linked}
  Data            {data}
  Tenant key      {key}
  Operator token  {admin_token}

Try it:

  curl {url}/v1/tools {auth}
  curl {url}/v1/servers/demo/tools/calculate {auth} -d '{{\"operation\": \"multiply\", \"x\": 6, \"y\": 7}}'
  curl '{url}/v1/servers/demo/resources/read?uri=demo://welcome' {auth}

An MCP client connects to {url}/mcp with the same header. `toolway tools` needs neither.

Press Ctrl-C to stop.",
        data = folder.path.display(),
        linked = url::form_urlencoded::byte_serialize(admin_token.trim().as_bytes()).collect::<String>(),
    );
}
