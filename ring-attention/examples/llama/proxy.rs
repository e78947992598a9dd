//! Which proxy a request goes through, by the variables that `huggingface_hub` follows.

use anyhow::{Context, Result};
use ureq::Proxy;
use url::Url;

#[derive(Default)]
pub(crate) struct Proxies {
    http: Option<String>,
    https: Option<String>,
    /// The hosts that are reached directly, with commas between them.
    exempt: String,
}

impl Proxies {
    /// A variable in lower case overrides the one in upper case, even if it is empty.
    pub(crate) fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        let get = |name: &str| {
            let value = variable(name).or_else(|| variable(&name.to_uppercase()));
            value.filter(|value| !value.is_empty())
        };
        Self {
            http: get("http_proxy").or_else(|| get("all_proxy")),
            https: get("https_proxy").or_else(|| get("all_proxy")),
            exempt: get("no_proxy").unwrap_or_default().to_lowercase(),
        }
    }

    pub(crate) fn of(&self, url: &Url) -> Result<Option<Proxy>> {
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http };
        let direct = self.exempt.split(',').any(|entry| exempts(entry.trim(), url));
        // The message leaves the value out, because it may hold a password.
        let parse =
            |proxy| Proxy::new(proxy).context("the proxy is not of the form http://host:port");
        proxy.as_ref().filter(|_| !direct).map(parse).transpose()
    }
}

/// A name covers itself and the names below it, and with a leading dot only those below it. It may come
/// with a scheme or a port, which then must match too.
fn exempts(entry: &str, url: &Url) -> bool {
    let (scheme, entry) = entry.split_once("://").unwrap_or(("all", entry));
    let entry = entry.trim_end_matches('/');
    let host = url.host_str().unwrap_or_default();
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or(0));
    let covers = |name: &str| match name.strip_suffix(entry.trim_start_matches('*')) {
        Some("") => true,
        Some(below) => {
            url.domain().is_some() && (below.ends_with('.') || entry.starts_with(['.', '*']))
        }
        None => false,
    };
    let names = [host, host.trim_matches(['[', ']']), &with_port];
    let matches = entry == "*" || !entry.is_empty() && names.into_iter().any(covers);
    matches && ["all", url.scheme()].contains(&scheme)
}
