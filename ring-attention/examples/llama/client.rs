//! Requests to the hub: through a proxy, along redirects, and again after a passing failure.

use std::{thread, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use ureq::{AgentBuilder, Error, ErrorKind, Response};
use url::Url;

use crate::{proxy::Proxies, report::note};

const REDIRECTS: usize = 20;
const RETRIES: u32 = 5;
/// The statuses that may be gone at the next try.
const PASSING: [u16; 6] = [408, 429, 500, 502, 503, 504];

pub(crate) struct Client {
    pub(crate) token: Option<String>,
    pub(crate) proxies: Proxies,
    /// The longest that a request may stand still, and the longest pause before another try.
    pub(crate) patience: Duration,
    /// The pause before the first retry. It doubles three times.
    pub(crate) pause: Duration,
}

impl Client {
    /// Follows redirects until an answer is none, or `is_enough`. None if there is no such file.
    pub(crate) fn ask(
        &self,
        method: &str,
        url: &str,
        is_enough: impl Fn(&Response) -> bool,
    ) -> Result<Option<Response>> {
        let mut url = Url::parse(url).context("HF_ENDPOINT is not a URL")?;
        let hub = url.origin();
        for _ in 0..=REDIRECTS {
            // Large files lie on other servers, which must not see the token.
            let token = self.token.as_deref().filter(|_| url.origin() == hub);
            let Some(response) = self.insist(method, &url, token)? else { return Ok(None) };
            if response.status() < 300 || is_enough(&response) {
                return Ok(Some(response));
            }
            let target = response.header("location").and_then(|target| url.join(target).ok());
            url = target.context("the hub redirects to no address")?;
        }
        bail!("the hub redirects more than {REDIRECTS} times")
    }

    /// One request, with its retries.
    fn insist(&self, method: &str, url: &Url, token: Option<&str>) -> Result<Option<Response>> {
        let agent = AgentBuilder::new().redirects(0);
        let agent = agent.timeout_read(self.patience).timeout_write(self.patience);
        let agent = self.proxies.of(url)?.into_iter().fold(agent, AgentBuilder::proxy);
        let mut request = agent.build().request_url(method, url);
        if let Some(token) = token {
            // ureq's own error would show it.
            ensure!(token.bytes().all(|byte| byte.is_ascii_graphic()), "the token is malformed");
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        let mut retries = 0;
        loop {
            let error = match request.clone().call() {
                Ok(response) => return Ok(Some(response)),
                Err(Error::Status(404, _)) => return Ok(None),
                Err(Error::Status(status @ (401 | 403), _)) => {
                    bail!(
                        "the hub answers {status}: check the name, and set HF_TOKEN if it is gated"
                    )
                }
                Err(error) => error,
            };
            let Some(pause) = self.pause_after(&error, retries) else { bail!("{error}") };
            note(format!("warning: {error}; trying again in {} s", pause.as_secs()));
            thread::sleep(pause);
            retries += 1;
        }
    }

    /// None if there is no point in another try.
    fn pause_after(&self, error: &Error, retries: u32) -> Option<Duration> {
        let asked = match error {
            Error::Status(status, response) if PASSING.contains(status) => asked_pause(response),
            _ if matches!(
                error.kind(),
                ErrorKind::Dns | ErrorKind::ConnectionFailed | ErrorKind::Io
            ) =>
            {
                None
            }
            _ => return None,
        };
        let pause = asked.unwrap_or_default().max(self.pause * (1 << retries.min(3)));
        (retries < RETRIES).then_some(pause.min(self.patience))
    }
}

/// The hub states its rate limit as `"api";r=0;t=55`: the requests that remain, and the seconds until
/// there are more.
fn asked_pause(response: &Response) -> Option<Duration> {
    let field = |name: &str| {
        let mut fields = response.header("ratelimit")?.split(';');
        fields.find_map(|field| field.trim().strip_prefix(name))
    };
    let reset = field("t=").filter(|_| field("r=") == Some("0"));
    Some(Duration::from_secs(reset.or(response.header("retry-after"))?.trim().parse().ok()?))
}
