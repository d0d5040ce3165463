//! Puts a server's settings together with the stored credentials that a new connection is to use.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use tokio::time::Instant;

use super::{
    Account, Replacement,
    bearer::Bearer,
    store::{Material, Stored},
};
use crate::{
    Error, Result, access,
    servers::{
        Auth, AuthKind, Recipe, Scrubber, Secrets,
        endpoint::{self, Target},
    },
};

/// The credentials of one connection, as they were read for it.
pub(crate) struct Supply {
    account: Account,
    /// The account's own and, beneath a user's variables, the tenant's. Each with its owner's hash.
    stored: Vec<(String, Option<Stored>)>,
    read_at: Instant,
    has_been_refused: AtomicBool,
}

impl Account {
    fn recipe(&self) -> Option<&Arc<Recipe>> {
        self.gateway.config.templates.get(self.server.settings.template.as_ref()?, &self.tenant.name).ok()
    }

    fn of_tenant(&self) -> Self {
        Self { owner: String::new(), ..self.clone() }
    }

    /// What the operator has put into a shared server is not a tenant's to replace.
    fn has_operators_secret(&self) -> bool {
        self.server.is_shared
            && self.owner.is_empty()
            && self.server.settings.auth.as_ref().is_some_and(Auth::has_secret)
    }

    /// Checks a credential that is about to be stored.
    pub(super) fn check(&self, material: &Material) -> Result<()> {
        let operators = |what: &str| Error::forbidden(format!("the operator has set this shared server's {what}"));
        match material {
            _ if self.has_operators_secret() => Err(operators("credential")),
            Material::Token(token) => Auth::bearer(token.clone()).headers().map(drop),
            Material::Headers(headers) => Auth::with_headers(headers.clone()).headers().map(drop),
            Material::Variables(variables) => {
                let recipe =
                    self.recipe().ok_or_else(|| Error::invalid("the server's template is no longer offered"))?;
                recipe.check(Some(variables))?;
                let is_set = |name: &String| self.server.settings.variables.iter().any(|set| set.contains_key(name));
                variables.keys().try_for_each(|name| match self.owner.is_empty() {
                    true if self.server.is_shared && is_set(name) => Err(operators(&format!("`{name}`"))),
                    false if !recipe.is_per_user(name) => Err(Error::invalid(format!("`{name}` is not `per_user`"))),
                    _ => Ok(()),
                })
            }
            Material::Grant(_) => Ok(()),
        }
    }

    pub(crate) async fn supply(self) -> Result<Supply> {
        let takes_variables = self.recipe().is_some_and(|recipe| recipe.has_variables());
        let takes_secret = self.server.settings.auth.as_ref().is_some_and(|it| it.kind != AuthKind::ClientCredentials);
        let own = (takes_variables || (takes_secret && !self.has_operators_secret())).then(|| self.clone());
        let beneath = (takes_variables && !self.owner.is_empty()).then(|| self.of_tenant());
        let (read_at, mut stored) = (Instant::now(), Vec::new());
        for account in [own, beneath].into_iter().flatten() {
            stored.push((access::hash(&account.owner), account.read().await?));
        }
        Ok(Supply { account: self, stored, read_at, has_been_refused: AtomicBool::new(false) })
    }
}

impl Supply {
    pub(crate) fn is_outdated_by(&self, new: &Replacement) -> bool {
        let differs = |stored: &Option<Stored>| stored.as_ref().map(|it| &it.id) != new.id.as_ref();
        self.stored.iter().any(|(owner_hash, stored)| *owner_hash == new.owner_hash && differs(stored))
    }

    fn layer(&self, place: usize) -> Option<&Stored> {
        self.stored.get(place)?.1.as_ref()
    }

    /// What to connect to. `scrubber` learns of each secret that goes there.
    pub(crate) fn target(&self, scrubber: &Scrubber) -> Result<Target> {
        let (account, own) = (&self.account, self.layer(0));
        let (mut server, mut bearer) = (account.server.settings.clone(), None);
        if let Some(auth) = &mut server.auth {
            match (auth.kind, own.map(|own| &own.material)) {
                (AuthKind::Bearer, Some(Material::Token(token))) => auth.token = Some(token.clone()),
                (AuthKind::Headers, Some(Material::Headers(headers))) => auth.headers = Some(headers.clone()),
                (AuthKind::Oauth, _) => bearer = Some(Some(account.grant_of(own, self.read_at)?.1)),
                (AuthKind::ClientCredentials, _) => bearer = Some(None),
                _ if account.owner.is_empty() && auth.has_secret() => {}
                (AuthKind::Bearer, _) => return Err(account.required("there is no `auth.token`", self.read_at)),
                (AuthKind::Headers, _) => return Err(account.required("there are no `auth.headers`", self.read_at)),
            }
        }
        if let Some(recipe) = account.recipe() {
            let variables = self.variables(recipe)?;
            scrubber.learn_from_template(recipe, &variables);
            server.variables = Some(variables);
        }
        scrubber.learn_from(&server);
        let mut target = endpoint::target(&server, &account.tenant, &account.gateway.config)?;
        if let Some(grant) = bearer {
            target.endpoint = target.endpoint.authorized_by(Arc::new(Bearer::new(account, scrubber, grant)));
        }
        Ok(target)
    }

    fn variables(&self, recipe: &Recipe) -> Result<Secrets> {
        let (account, is_users) = (&self.account, !self.account.owner.is_empty());
        let of = |stored: Option<&Stored>| match stored.map(|it| &it.material) {
            Some(Material::Variables(variables)) => variables.clone(),
            _ => Secrets::new(),
        };
        let (servers, tenants) =
            (account.server.settings.variables.clone().unwrap_or_default(), of(self.layer(is_users.into())));
        let layers = if account.server.is_shared { [tenants, servers] } else { [servers, tenants] };
        let mut variables: Secrets = layers.into_iter().flatten().collect();
        if is_users {
            variables.retain(|name, _| !recipe.is_per_user(name));
            variables.extend(of(self.layer(0)).into_iter().filter(|(name, _)| recipe.is_per_user(name)));
        }
        let Some(name) = recipe.missing(&variables) else { return Ok(variables) };
        let owner = if recipe.is_per_user(name) { account.clone() } else { account.of_tenant() };
        Err(owner.required(&format!("there is no `variables.{name}`"), self.read_at))
    }

    /// The server has answered 401. `None` means that it was not to a stored credential.
    pub(crate) fn refused(&self, why: &str) -> Option<Error> {
        let (account, own) = (self.account.clone(), self.layer(0)?);
        let error = account.required(why, self.read_at);
        // A grant fails only by its authorization server's word.
        if !matches!(own.material, Material::Grant(_)) && !self.has_been_refused.swap(true, SeqCst) {
            let (id, sealed) = (own.id.clone(), own.sealed.clone());
            let mark = async move { account.mark_failed(&id, &sealed, "the server answered HTTP 401").await };
            self.account.gateway.tasks.spawn(mark);
        }
        Some(error)
    }
}
