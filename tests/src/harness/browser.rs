//! As much of a browser as a login takes: it follows redirects, keeps cookies and submits forms.

use std::collections::{BTreeMap, HashMap};

use reqwest::{Client, RequestBuilder, Url, redirect::Policy};

use super::Reply;

/// A return URL that is never fetched: a browser stops when it is sent there.
pub const APPLICATION: &str = "http://localhost/connected";

pub struct Browser {
    http: Client,
    cookies: BTreeMap<String, String>,
}

/// The URL and the response at which a browser has stopped following redirects.
pub struct Visit {
    pub url: Url,
    /// The page, or the redirect to one that is not on 127.0.0.1 or `localhost` with a port.
    pub reply: Reply,
}

impl Visit {
    pub fn query(&self) -> HashMap<String, String> {
        self.url.query_pairs().into_owned().collect()
    }

    #[track_caller]
    pub fn code(&self) -> String {
        self.query().remove("code").unwrap_or_else(|| panic!("no code at {}: {:.2000}", self.url, self.reply.text()))
    }
}

impl Default for Browser {
    #[expect(clippy::disallowed_methods, reason = "this is a user's browser, not the gateway")]
    fn default() -> Self {
        let http = Client::builder().no_proxy().tls_certs_only([]).redirect(Policy::none()).build().unwrap();
        Self { http, cookies: BTreeMap::new() }
    }
}

impl Browser {
    /// For the scripted authorization server, which takes the user from a cookie.
    pub fn signed_in_as(user: &str) -> Self {
        Self { cookies: [("user".into(), user.into())].into(), ..Self::default() }
    }

    pub async fn open(&mut self, url: &str) -> Visit {
        self.try_open(url).await.unwrap()
    }

    pub async fn try_open(&mut self, url: &str) -> reqwest::Result<Visit> {
        self.follow(self.http.get(url)).await
    }

    pub async fn submit(&mut self, page: &Visit, form: &str) -> Visit {
        let request = self.http.post(page.url.clone()).header("Content-Type", "application/x-www-form-urlencoded");
        self.follow(request.body(form.to_owned())).await.unwrap()
    }

    async fn follow(&mut self, mut request: RequestBuilder) -> reqwest::Result<Visit> {
        for _ in 0..20 {
            let cookies: Vec<_> = self.cookies.iter().map(|(name, value)| format!("{name}={value}")).collect();
            let response = request.header("Cookie", cookies.join("; ")).send().await?;
            let url = response.url().clone();
            let reply = Reply::try_read(response).await?;
            for cookie in reply.headers.get_all("set-cookie") {
                let (name, value) = cookie.to_str().unwrap().split(';').next().unwrap().split_once('=').unwrap();
                self.cookies.insert(name.into(), value.into());
            }
            let Some(url) = reply.header("location").map(|next| url.join(next).unwrap()) else {
                return Ok(Visit { url, reply });
            };
            if !matches!((url.host_str(), url.port()), (Some("127.0.0.1" | "localhost"), Some(_))) {
                return Ok(Visit { url, reply });
            }
            request = self.http.get(url);
        }
        panic!("the redirects do not end")
    }
}
